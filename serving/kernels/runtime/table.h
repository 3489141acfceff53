// An embedding, optionally with the linear layer that follows it folded in.
//
// Folded rows are computed on first use, so loading stays fast and rare tokens take no memory.
// A row has the same bits whenever it is computed.
#pragma once

#include <atomic>
#include <mutex>

#include "runtime/matrix.h"

namespace rnnserve {

class Table {
 public:
  Table(const float* embedding, int tokens, int width, std::shared_ptr<const Matrix> layer);

  // Safe from several threads. With `found`, it says where each row is and copies as few as it can.
  void look_up(const int32_t* tokens, int count, float* y, size_t y_stride, Workspace& workspace,
               float** found = nullptr);

  int tokens() const { return int(embedding_.rows()); }
  int width() const { return layer_ ? layer_->outputs() : embedding_width_; }

 private:
  Buffer<float> embedding_, folded_;
  int embedding_width_;
  std::shared_ptr<const Matrix> layer_;
  std::vector<std::atomic<float*>> folded_rows_;  // by token; null until computed
  size_t used_ = 0;
  std::mutex writing_;
};

}  // namespace rnnserve
