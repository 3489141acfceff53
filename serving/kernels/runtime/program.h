// A graph, lowered to instructions over rows of floats, and the machine that runs them.
//
// A value has a row for each of an encoder's tokens or a step's hypotheses. A shared value has
// fewer: one for each sentence in the encoder, and in a step one for all the hypotheses with the
// same parent.
#pragma once

#include "runtime/pool.h"
#include "runtime/table.h"

namespace rnnserve {

// Some columns of a buffer.
struct View {
  int buffer, column, width;
  bool shared;
};

enum class Op {
  kLookUp,
  kPosition,
  kLinear,
  kCopy,
  kAdd,
  kSubtract,
  kMultiply,
  kSigmoid,
  kTanh,
  kRelu,
  kLayerNorm,
  kGru,
  kLstm,
  kAttention,
  kFill,
  kMean,
  kScan,  // the encoder's
};

// It runs over the rows of its first output. A cell's fourth input, if any, is added to its first.
// A scan's inputs are the sequence, then its body's
// input, states and next states; its outputs are the sequence of the first state.
struct Instruction {
  Op op;
  std::vector<View> outputs, inputs;
  std::shared_ptr<const Matrix> matrix;
  std::shared_ptr<Table> table;
  std::shared_ptr<const Buffer<float>>
      constants;  // a norm's gain and bias, or the row to fill with
  int constants_width = 0;
  float epsilon = 0;
  bool backward = false;
  std::vector<Instruction> body;
  size_t index = 0;  // an attention's pool, or the ids that are looked up: 0, or 1 + a feature
};

struct Program {
  // Refuses any instruction that would reach outside its buffers.
  Program(std::vector<int> widths, std::vector<Instruction> instructions, std::vector<View> inputs,
          std::vector<View> outputs);

  void check(const std::vector<View>& views) const;

  std::vector<int> widths;  // by buffer
  // By buffer: whether its rows may stay where they are, in a table or in a scan's sequence.
  std::vector<bool> borrows;
  std::vector<Instruction> instructions;
  std::vector<View> inputs, outputs;
};

// What one run of a program covers.
struct Batch {
  std::vector<int32_t> tokens, positions, shared_row;  // by row
  std::vector<int32_t> slots;                          // by shared row
  std::vector<std::vector<int32_t>> features;          // the encoder's, each by row
  // The encoder's: sentences are sorted longest first, and position t's tokens start at starts[t].
  std::vector<int> starts;
  // The step's: the width of the attention weights.
  int longest = 0;
};

class Machine {
 public:
  Machine(std::shared_ptr<const Program> program, std::vector<Pool>& pools, Workspace& workspace);

  void reserve(int rows);
  void run(const Batch& batch);

  float* row(const View& view, int index) const {
    const std::vector<float*>& borrowed = borrowed_[view.buffer];
    return (borrowed.empty() ? buffers_[view.buffer][index] : borrowed[index]) + view.column;
  }
  size_t stride(const View& view) const { return buffers_[view.buffer].stride(); }
  const float* weights(size_t pool, const Batch& batch, int index) const;
  const Program& program() const { return *program_; }

 private:
  void execute(const Instruction& instruction, const Batch& batch, int rows);
  void execute_row(const Instruction& instruction, const Batch& batch, int index);
  void attend(const Instruction& instruction, const Batch& batch, int rows);
  void scan(const Instruction& instruction, const Batch& batch);
  void mean(const View& x, const View& y, const Batch& batch, int sentence);

  std::shared_ptr<const Program> program_;
  std::vector<Pool>& pools_;
  Workspace& workspace_;
  std::vector<Buffer<float>> buffers_;
  std::vector<std::vector<float*>> borrowed_;  // by buffer, then row
  struct Weights {
    Buffer<float> rows;
    bool shared = false;
  };
  std::vector<Weights> weights_;  // by pool
};

}  // namespace rnnserve
