#pragma once

#include <string_view>
#include <vector>

#include "runtime/engine/operation.h"

namespace hvd {

// Operations by name. It chains them through their own fields, so that adding and removing one
// allocates nothing, and hashes its name once.
class NameTable {
 public:
  // False if another has the name.
  bool add(const OperationPtr& op);
  // Does nothing unless that very operation is here.
  void remove(const Operation& op);
  // Null if there is none.
  [[nodiscard]] OperationPtr find(std::string_view name) const;
  [[nodiscard]] std::vector<OperationPtr> all() const;
  [[nodiscard]] bool empty() const { return size_ == 0; }

 private:
  void grow();

  std::vector<OperationPtr> buckets_{16};  // A power of two.
  size_t size_ = 0;
};

}  // namespace hvd
