#include "runtime/engine/name_table.h"

#include <utility>

namespace hvd {
namespace {

// The link that points to the operation of this name, or the null one at the end of its chain.
auto& link_to(auto& buckets, std::string_view name, size_t hash) {
  auto* link = &buckets[hash & (buckets.size() - 1)];
  while (*link && ((*link)->name_hash != hash || (*link)->request.name != name)) {
    link = &(*link)->next_by_name;
  }
  return *link;
}

}  // namespace

bool NameTable::add(const OperationPtr& op) {
  if (size_ == buckets_.size()) grow();
  op->name_hash = std::hash<std::string_view>()(op->request.name);
  OperationPtr& link = link_to(buckets_, op->request.name, op->name_hash);
  if (link) return false;
  link = op;
  ++size_;
  return true;
}

void NameTable::remove(const Operation& op) {
  OperationPtr* link = &buckets_[op.name_hash & (buckets_.size() - 1)];
  while (*link && link->get() != &op) link = &(*link)->next_by_name;
  if (!*link) return;
  *link = std::move((*link)->next_by_name);
  --size_;
}

OperationPtr NameTable::find(std::string_view name) const {
  return link_to(buckets_, name, std::hash<std::string_view>()(name));
}

std::vector<OperationPtr> NameTable::all() const {
  std::vector<OperationPtr> operations;
  for (const OperationPtr& first : buckets_) {
    for (OperationPtr op = first; op; op = op->next_by_name) operations.push_back(op);
  }
  return operations;
}

void NameTable::grow() {
  const std::vector<OperationPtr> operations = all();
  buckets_.assign(2 * buckets_.size(), nullptr);
  for (const OperationPtr& op : operations) {
    op->next_by_name = std::exchange(buckets_[op->name_hash & (buckets_.size() - 1)], op);
  }
}

}  // namespace hvd
