#include "tensor_table.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "torch_api.h"

namespace agron {
namespace {

constexpr size_t kKindColumns = 8, kCodeBits = 3, kKindBits = kKindColumns * kCodeBits;  // as in protocol.py

// The memory of one tensor, and the entry that it belongs to.
struct Extent {
  uintptr_t begin, end;
  size_t entry;
};

// The indices of the extents, in the order of their addresses. This is a radix sort on the bits that differ, because on
// a long list the mispredicted branches of a comparison sort cost as much as the whole scan.
std::vector<uint32_t> sort_by_address(const std::vector<Extent>& extents) {
  constexpr int kBits = 8, kDigits = 1 << kBits;
  std::vector<uint32_t> order(extents.size());
  std::iota(order.begin(), order.end(), 0);
  if (extents.size() < kDigits / 4) {
    std::sort(order.begin(), order.end(), [&](uint32_t a, uint32_t b) { return extents[a].begin < extents[b].begin; });
    return order;
  }
  uintptr_t unsorted = 0;
  for (const Extent& extent : extents) unsorted |= extent.begin ^ extents[0].begin;
  std::vector<uint32_t> sorted(order.size());
  while (unsorted) {
    const int shift = __builtin_ctzll(unsorted);
    const auto digit = [&](uint32_t i) { return extents[i].begin >> shift & (kDigits - 1); };
    uint32_t next[kDigits + 1] = {};
    for (uint32_t i = 0; i < extents.size(); ++i) ++next[digit(i) + 1];
    std::partial_sum(next, next + kDigits, next);
    for (uint32_t i : order) sorted[next[digit(i)]++] = i;
    order.swap(sorted);
    unsorted &= ~(uintptr_t{kDigits - 1} << shift);
  }
  return order;
}

// Like `sort_by_address`, but it first tries the last order found for this many extents, as tensors seldom move.
const std::vector<uint32_t>& order_by_address(const std::vector<Extent>& extents) {
  thread_local std::vector<uint32_t> recent[7];
  std::vector<uint32_t>& order = recent[extents.size() % 7];
  const auto is_before = [&](uint32_t a, uint32_t b) { return extents[a].begin < extents[b].begin; };
  if (order.size() != extents.size() || !std::is_sorted(order.begin(), order.end(), is_before)) {
    order = sort_by_address(extents);
  }
  return order;
}

template <class Fill>
py::bytes words(size_t count, Fill fill) {
  py::bytes result(nullptr, count * sizeof(int64_t));
  char* next = PyBytes_AS_STRING(result.ptr());
  fill([&](int64_t word) { std::memcpy(std::exchange(next, next + sizeof(word)), &word, sizeof(word)); });
  return result;
}

}  // namespace

TensorTable::TensorTable(const py::sequence& lists, const py::object& attached) {
  for (py::handle list : lists) lists_.emplace_back(py::reinterpret_borrow<py::object>(list));
  columns = lists_.size();
  require(columns > 0, "expected at least one list");
  if (!attached.is_none()) {
    const py::tuple fields(attached);
    lists_.emplace_back(fields[0]);
    for (py::handle list : fields[1]) lists_.emplace_back(py::reinterpret_borrow<py::object>(list));
    require(attached_count() == 1 || attached_count() + 1 <= columns, "there are more lists of scales than slots");
  }
  for (const py::tuple& list : lists_) require(list.size() == length(), "the lists differ in length");
  entries.reserve(length());
  cells.reserve(length() * columns);
  attached_.reserve(length() * attached_count());
}

TensorTable::TensorTable(const py::sequence& lists, bool row_major, const py::object& attached)
    : TensorTable(lists, attached) {
  for (size_t i = 0; i < length(); ++i) require(add(i, row_major), "the tensors are on different devices");
}

TensorTable TensorTable::scan(const py::sequence& lists, bool row_major, const py::object& attached,
                              const std::optional<Positions>& only) {
  TensorTable table(lists, attached);
  const size_t length = table.length();
  for (size_t i = 0, count = only ? only->size() : length; i < count; ++i) {
    const size_t position = only ? (*only)[i] : i;
    require(position < length, "a position is outside the lists");
    const py::handle first = table.tensor(position, 0);
    if (!first.is_none() && !torch_api::is_plain(first.ptr())) {  // saves a throw for each of a model's DTensors
      table.odd.push_back(position);
      continue;
    }
    try {
      if (!table.add(position, row_major)) table.elsewhere.push_back(position);
    } catch (const Irregular&) {
      table.cells.resize(table.entries.size() * table.columns);
      table.attached_.resize(table.entries.size() * table.attached_count());
      table.odd.push_back(position);
    }
  }
  table.leave_out_overlaps({});
  return table;
}

bool TensorTable::add(int64_t position, bool row_major) {
  if (tensor(position, 0).is_none()) return has_none_ = true;
  const TensorView first(tensor(position, 0));
  require(is_floating(first.dtype), "expected float32, bfloat16 or float16");
  require(row_major ? first.is_row_major() : first.is_dense(), "a tensor has gaps, repeats or the wrong order");
  if (!entries.empty() && first.device != device_) return false;
  cells.resize(cells.size() + columns);
  Span* own = &cells[cells.size() - columns];
  own[0].data = first.data, own[0].dtype = first.dtype;
  for (size_t column = 1; column < columns; ++column) {
    if (tensor(position, column).is_none()) {
      has_none_ = true;
      continue;
    }
    const TensorView t(tensor(position, column));
    require(is_floating(t.dtype) || (column > 1 && is_compact(t.dtype)), "expected float32, bfloat16 or float16");
    require(!(t.device != first.device), "the tensors of an entry are on different devices");
    require(t.matches(first), "the tensors of an entry differ in shape or strides");
    own[column].data = t.data, own[column].dtype = t.dtype;
  }
  if (attached_count()) attach(position, first);
  device_ = first.device;
  entries.push_back({position, first.size});
  return true;
}

void TensorTable::attach(int64_t position, const TensorView& first) {
  const auto floats = [&](size_t list, int64_t size) {
    const TensorView t(tensor(position, list));
    require(t.dtype == Dtype::Float32 && t.size == size && t.is_row_major() && !(t.device != first.device),
            "a step count or the scales of a slot have the wrong dtype, size or device");
    return reinterpret_cast<float*>(t.data);
  };
  attached_.push_back(floats(columns, 1));
  for (size_t slot = 0; slot + 1 < attached_count(); ++slot) {
    const bool has_codes = size_of(cell(entries.size(), 2 + slot).dtype) == 1;
    require(!has_codes || (first.size % kCodeBlock == 0 && first.is_row_major()),
            "8-bit codes need whole blocks in order");
    attached_.push_back(has_codes ? floats(columns + 1 + slot, first.size / kCodeBlock) : nullptr);
  }
}

void TensorTable::leave_out_overlaps(const std::vector<Range>& others) {
  const size_t count = entries.size();
  std::vector<Extent> extents;
  extents.reserve(cells.size() + others.size());
  for (size_t entry = 0; entry < count; ++entry) {
    for (size_t column = 0; entries[entry].size && column < columns; ++column) {
      const Span& span = cell(entry, column);
      const auto begin = reinterpret_cast<uintptr_t>(span.data);
      if (begin) extents.push_back({begin, begin + entries[entry].size * size_of(span.dtype), entry});
    }
  }
  for (const auto& [begin, end] : others) extents.push_back({begin, end, count});

  std::vector<char> overlaps(count + 1);
  Extent furthest{0, 0, count};  // of those so far, the one that ends last
  for (uint32_t i : order_by_address(extents)) {
    const Extent& extent = extents[i];
    if (extent.begin < furthest.end) overlaps[extent.entry] = overlaps[furthest.entry] = true;
    if (extent.end > furthest.end) furthest = extent;
  }

  size_t kept = std::find(overlaps.begin(), overlaps.end() - 1, true) - overlaps.begin();
  for (size_t entry = kept; entry < count; ++entry) {
    if (overlaps[entry]) {
      odd.push_back(entries[entry].position);
      continue;
    }
    std::copy_n(&cells[entry * columns], columns, &cells[kept * columns]);
    std::copy_n(attached_.begin() + entry * attached_count(), attached_count(),
                attached_.begin() + kept * attached_count());
    entries[kept++] = entries[entry];
  }
  entries.resize(kept);
  cells.resize(kept * columns);
  attached_.resize(kept * attached_count());
}

void TensorTable::require_cpu(size_t full) const {
  require(device_.type == dlpack::kCpu, "expected CPU tensors");
  require(columns >= full, "the table has too few lists");
  for (size_t entry = 0; has_none_ && entry < entries.size(); ++entry) {
    for (size_t column = 0; column < full; ++column)
      require(cell(entry, column).dtype != Dtype::None, "a tensor is None");
  }
}

std::optional<int64_t> TensorTable::first_position() const {
  return entries.empty() ? std::nullopt : std::optional(entries[0].position);
}

TensorTable::Positions TensorTable::positions() const {
  Positions found;
  for (const Entry& entry : entries) found.push_back(entry.position);
  return found;
}

std::vector<std::vector<int>> TensorTable::kinds() const {
  std::vector<std::vector<int>> found;
  const auto same_dtype = [](const Span& a, const Span& b) { return a.dtype == b.dtype; };
  for (const Span *own = cells.data(), *end = own + cells.size(); own != end; own += columns) {
    if (!found.empty() && std::equal(own, own + columns, own - columns, same_dtype)) continue;
    std::vector<int> kind(columns);
    std::transform(own, own + columns, kind.begin(), [](const Span& span) { return static_cast<int>(span.dtype); });
    if (std::find(found.begin(), found.end(), kind) == found.end()) found.push_back(kind);
  }
  return found;
}

void TensorTable::bump_versions(const std::vector<bool>& written) const {
  require(written.size() == columns, "expected a flag for each list");
  std::vector<PyObject*> changed;
  changed.reserve(cells.size());
  for (size_t column = 0; column < columns; ++column) {
    for (size_t entry = 0; written[column] && entry < entries.size(); ++entry) {
      if (cell(entry, column).dtype != Dtype::None) changed.push_back(tensor(entries[entry].position, column).ptr());
    }
  }
  torch_api::bump_versions(changed);
}

int64_t TensorTable::kind(size_t entry, size_t typed) const {
  int64_t kind = 0;
  for (size_t column = 0; column < std::min({typed, columns, kKindColumns}); ++column) {
    kind |= static_cast<int64_t>(cell(entry, column).dtype) << (kKindBits - kCodeBits * (column + 1));
  }
  return kind;
}

TensorTable::Positions TensorTable::unfamiliar(size_t typed, const py::bytes& known) const {
  const std::string_view bytes(known);
  require(bytes.size() == length() * sizeof(int64_t), "expected a kind for each position");
  Positions found;
  for (size_t entry = 0; entry < entries.size(); ++entry) {
    int64_t expected;
    std::memcpy(&expected, bytes.data() + entries[entry].position * sizeof(expected), sizeof(expected));
    bool differs = (kind(entry, typed) ^ expected) & ((1 << (kKindBits - kCodeBits)) - 1);
    for (size_t column = typed; column < columns; ++column) differs |= cell(entry, column).dtype > Dtype::Float32;
    if (differs) found.push_back(entries[entry].position);
  }
  return found;
}

std::pair<py::bytes, py::bytes> TensorTable::layout(size_t typed) const {
  const py::bytes sizes = words(entries.size(), [&](auto append) {
    for (size_t entry = 0; entry < entries.size(); ++entry)
      append(entries[entry].size << kKindBits | kind(entry, typed));
  });
  const py::bytes records = words(entries.size() * (2 + lists_.size()), [&](auto append) {
    for (size_t entry = 0; entry < entries.size(); ++entry) {
      append(entries[entry].position), append(entries[entry].size);
      for (size_t column = 0; column < columns; ++column) append(reinterpret_cast<int64_t>(cell(entry, column).data));
      for (size_t k = 0; k < attached_count(); ++k) append(reinterpret_cast<int64_t>(attached(entry, k)));
    }
  });
  return {sizes, records};
}

}  // namespace agron
