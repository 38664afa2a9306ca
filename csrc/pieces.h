// Spreads the entries of a table over the threads.
#pragma once

#include "parallel.h"
#include "tensor_table.h"

namespace agron {

// A table cut into pieces of work. Where the cuts fall depends only on the sizes of the tensors, so a sum over the
// pieces has the same bits on any number of threads.
class Pieces {
 public:
  struct Piece {
    size_t entry;
    int64_t begin, size;
  };

  explicit Pieces(const SpanTable& table) : table_(table) {
    int64_t pending = 0;  // small tensors share a task
    for (size_t entry = 0; entry < table.entries.size(); ++entry) {
      for (int64_t begin = 0, size = table.entries[entry].size; begin < size; begin += kTaskElements) {
        if (pending == 0) tasks_.push_back(pieces_.size());
        pieces_.push_back({entry, begin, std::min(kTaskElements, size - begin)});
        pending += pieces_.back().size;
        if (pending >= kTaskElements) pending = 0;
      }
    }
    tasks_.push_back(pieces_.size());
  }

  size_t count() const { return pieces_.size(); }
  const Piece& operator[](size_t index) const { return pieces_[index]; }

  Span span(const Piece& piece, size_t column) const {
    const Span& whole = table_.cell(piece.entry, column);
    return {whole.data ? whole.data + piece.begin * size_of(whole.dtype) : nullptr, whole.dtype};
  }

  // Calls body(index, piece) for each piece, without the GIL.
  template <class Body>
  void read(int threads, const Body& body) const {
    const py::gil_scoped_release unlocked;
    parallel_for(tasks_.size() - 1, threads, [&](size_t task) { run(task, body); });
  }

  // The same with denormal numbers flushed to zero. It starts at the end, which the norm's pass has left in the cache.
  template <class Body>
  void write(int threads, const Body& body) const {
    const py::gil_scoped_release unlocked;
    parallel_for(tasks_.size() - 1, threads, [&](size_t task) {
      const FlushDenormals flushed;
      run(tasks_.size() - 2 - task, body);
    });
  }

 private:
  template <class Body>
  void run(size_t task, const Body& body) const {
    for (size_t i = tasks_[task]; i < tasks_[task + 1]; ++i) body(i, pieces_[i]);
  }

  const SpanTable& table_;
  std::vector<Piece> pieces_;
  std::vector<size_t> tasks_;  // the first piece of each task, and then the number of pieces
};

}  // namespace agron
