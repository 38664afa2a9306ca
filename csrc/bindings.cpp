#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "accumulation_buffer.h"
#include "containers.h"
#include "cpu/dispatch.h"
#include "list_ops.h"
#include "loss.h"
#include "step_ops.h"
#include "torch_api.h"

using namespace agron;
using namespace pybind11::literals;

PYBIND11_MODULE(_C, m) {
  m.doc() = "The CPU kernels and the accumulation buffer. Private: agron_kernels._backends.protocol gives the meaning.";
  torch_api::connect();
  cpu::choose_instruction_set();
  py::register_exception<Irregular>(m, "Irregular", PyExc_ValueError);

#ifdef _OPENMP
  m.attr("has_openmp") = true;
#else
  m.attr("has_openmp") = false;
#endif
  m.def("instruction_sets", &cpu::instruction_sets);
  m.def("instruction_set", &cpu::instruction_set);
  m.def("use_instruction_set", &cpu::use_instruction_set);
  m.def("calls_libtorch_directly", &torch_api::is_direct);
  m.def("call_libtorch_directly", &torch_api::set_direct);
  m.def("prefer_huge_pages", &prefer_huge_pages);

  m.def("row_stats", &row_stats);
  m.def("pair_stats", &pair_stats);
  m.def("mixture_sums", &mixture_sums);
  m.def("finish", &finish);
  m.def("row_grad", &row_grad);
  m.def("pair_grad", &pair_grad);

  py::class_<TensorTable>(m, "TensorTable")
      .def(py::init<const py::sequence&, bool, const py::object&>(), "lists"_a, "row_major"_a,
           "attached"_a = py::none())
      .def_static("scan", &TensorTable::scan, "lists"_a, "row_major"_a, "attached"_a = py::none(),
                  "only"_a = py::none())
      .def_readonly("odd", &TensorTable::odd)
      .def_readonly("elsewhere", &TensorTable::elsewhere)
      .def_property_readonly("has_none", &TensorTable::has_none)
      .def_property_readonly("first_position", &TensorTable::first_position)
      .def_property_readonly("positions", &TensorTable::positions)
      .def("__len__", [](const TensorTable& table) { return table.entries.size(); })
      .def("leave_out_overlaps", &TensorTable::leave_out_overlaps)
      .def("kinds", &TensorTable::kinds)
      .def("bump_versions", &TensorTable::bump_versions)
      .def("unfamiliar", &TensorTable::unfamiliar)
      .def("layout", &TensorTable::layout);

  py::class_<Adjustment>(m, "Adjustment")
      .def(py::init<double, double, double, int64_t, int64_t, int64_t, std::vector<int64_t>, py::object>(),
           "coefficient"_a, "clip_value"_a, "noise_std"_a = 0.0, "key"_a = 0, "count"_a = 0, "first_position"_a = 0,
           "starts"_a = py::tuple(), "factors"_a = py::none());

  py::class_<Step>(m, "Step").def(py::init<std::string, std::string, std::string, size_t, std::vector<float>,
                                           std::vector<py::object>, bool, py::object>(),
                                  py::kw_only(), "rule"_a, "hyperparameters"_a, "group_of"_a, "slots"_a,
                                  "ema_weights"_a, "counters"_a, "has_directions"_a, "norms"_a);

  m.def("norm", &agron::norm, "table"_a, "p"_a, "scale"_a, "each"_a, "threads"_a);
  m.def("scale_noise", &scale_noise, "table"_a, "adjustment"_a, "threads"_a);
  m.def("step", &agron::step, "table"_a, "adjustment"_a, "step"_a, "threads"_a);
  m.def("directions", &directions, "table"_a, "adjustment"_a, "step"_a, "threads"_a);
  m.def("direction_norms", &direction_norms, "table"_a, "adjustment"_a, "step"_a, "out"_a, "threads"_a);
  const auto blend_all = [](const TensorTable& table, int mode, double weight, int threads) {
    table.require_cpu(2);
    require(mode >= 0 && mode <= static_cast<int>(cpu::Blend::Lerp), "no such mode");
    blend(table, std::vector(table.entries.size(), static_cast<cpu::Blend>(mode)), weight, threads);
  };
  m.def("blend", blend_all, "table"_a, "mode"_a, "weight"_a, "threads"_a);

  py::class_<Snapshot>(m, "Snapshot").def(py::init<const py::list&>()).def("holds", &Snapshot::holds);
  py::class_<NumberField>(m, "NumberField")
      .def(py::init<py::object, int, int, double, double, double, py::tuple>(), "key"_a, "index"_a, "length"_a, "low"_a,
           "high"_a, "if_missing"_a, "choices"_a);
  py::class_<GroupReader>(m, "GroupReader")
      .def(py::init<std::vector<NumberField>, const py::dict&>(), "fields"_a, "switches"_a)
      .def("read", &GroupReader::read);
  m.def("gradients", &torch_api::gradients);
  m.def("same_members", &same_members);
  m.def("gather_state", &gather_state);
  m.def("digest", &digest);

  using Buffer = AccumulationBuffer;
  py::class_<Buffer>(m, "AccumulationBuffer")
      .def(py::init<std::vector<Buffer::Dims>, std::vector<Buffer::Dims>>())
      .def_property_readonly("size", &Buffer::size)
      .def_property_readonly("offsets", &Buffer::offsets)
      .def_property_readonly("filled", &Buffer::filled)
      .def("mark", &Buffer::mark)
      .def("reset", &Buffer::reset)
      .def("add", &Buffer::add)
      .def("add_cuda", &Buffer::add_cuda);
}
