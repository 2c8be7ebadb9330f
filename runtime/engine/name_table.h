#pragma once

#include <string_view>
#include <utility>
#include <vector>

#include "runtime/engine/operation.h"

namespace hvd {

// Operations by name. It chains them through their own fields, so that adding and removing one
// allocates nothing, and hashes its name once.
class NameTable {
 public:
  // Returns false if another has the name.
  bool add(const OperationPtr& op) {
    if (size_ == buckets_.size()) grow();
    op->name_hash = std::hash<std::string_view>()(op->request.name);
    OperationPtr& link = link_to(buckets_, op->request.name, op->name_hash);
    if (link) return false;
    link = op;
    ++size_;
    return true;
  }
  // Does nothing unless that very operation is here.
  void remove(const Operation& op) {
    OperationPtr* link = &buckets_[op.name_hash & (buckets_.size() - 1)];
    while (*link && link->get() != &op) link = &(*link)->next_by_name;
    if (!*link) return;
    *link = std::move((*link)->next_by_name);
    --size_;
  }
  // Returns null if there is none.
  [[nodiscard]] OperationPtr find(std::string_view name) const {
    return link_to(buckets_, name, std::hash<std::string_view>()(name));
  }
  [[nodiscard]] std::vector<OperationPtr> all() const {
    std::vector<OperationPtr> operations;
    for (const OperationPtr& first : buckets_) {
      for (OperationPtr op = first; op; op = op->next_by_name) operations.push_back(op);
    }
    return operations;
  }
  [[nodiscard]] bool empty() const { return size_ == 0; }

 private:
  // Returns the link to the operation of this name, or the null one at the end of its chain.
  static auto link_to(auto& buckets, std::string_view name, size_t hash) -> decltype(buckets[0]) {
    auto* link = &buckets[hash & (buckets.size() - 1)];
    while (*link && ((*link)->name_hash != hash || (*link)->request.name != name)) {
      link = &(*link)->next_by_name;
    }
    return *link;
  }

  void grow() {
    const std::vector<OperationPtr> operations = all();
    buckets_.assign(2 * buckets_.size(), nullptr);
    for (const OperationPtr& op : operations) {
      op->next_by_name = std::exchange(buckets_[op->name_hash & (buckets_.size() - 1)], op);
    }
  }

  std::vector<OperationPtr> buckets_{16};  // A power of two.
  size_t size_ = 0;
};

}  // namespace hvd
