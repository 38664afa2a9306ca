#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "accumulation_buffer.h"
#include "cpu/dispatch.h"
#include "list_ops.h"
#include "row_ops.h"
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
  m.def("row_grad", &row_grad);
  m.def("plain_loss", &plain_loss);
  m.def("plain_loss_grad", &plain_loss_grad);

  py::class_<TensorTable>(m, "TensorTable")
      .def(py::init<const py::sequence&, bool>())
      .def_property_readonly("complete", &TensorTable::complete)
      .def_property_readonly("first_row", &TensorTable::first_row)
      .def("is_disjoint", &TensorTable::is_disjoint)
      .def("holds_scalars_for", &TensorTable::holds_scalars_for)
      .def("kinds", &TensorTable::kinds)
      .def("part", &TensorTable::part)
      .def("bump_versions", &TensorTable::bump_versions)
      .def("layout", &TensorTable::layout);

  py::class_<Adjustment>(m, "Adjustment")
      .def(py::init<double, double, double, int64_t, int64_t, int64_t, std::vector<int64_t>>(), "coefficient"_a,
           "clip_value"_a, "noise_std"_a = 0.0, "key"_a = 0, "count"_a = 0, "first_position"_a = 0,
           "starts"_a = py::tuple());

  m.def("norm", &agron::norm);
  m.def("scale_noise", &scale_noise);
  m.def("blend", [](const TensorTable& table, int mode, float weight, int threads) {
    table.require_cpu(2, 2);
    require(mode >= 0 && mode <= static_cast<int>(cpu::Blend::Lerp), "no such mode");
    blend(table, std::vector(table.rows.size(), static_cast<cpu::Blend>(mode)), weight, threads);
  });
  m.def("adamw", [](const TensorTable& table, const TensorTable& steps, const Adjustment& adjustment, double lr,
                    double beta1, double beta2, double eps, double weight_decay, double ema_weight, int threads) {
    adamw(table, steps, adjustment, {lr, beta1, beta2, eps, weight_decay, ema_weight}, threads);
  });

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
