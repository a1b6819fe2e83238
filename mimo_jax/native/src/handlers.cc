// The kernels, as XLA's foreign function interface calls them. Their Python callers check shapes and types.
#include "attention.h"
#include "filters.h"
#include "products.h"
#include "rowwise.h"
#include "xla/ffi/api/ffi.h"

namespace mimo {
namespace {

namespace ffi = xla::ffi;

// Every handler takes its buffers as two lists and its settings as one array, so that the interface's
// templates are compiled once.
struct Call {
  ffi::RemainingArgs inputs;
  ffi::RemainingRets outputs;
  ffi::Span<const int64_t> settings;

  ffi::AnyBuffer input(int i) const { return *inputs.get<ffi::AnyBuffer>(i); }
  ffi::AnyBuffer output(int i) const { return **outputs.get<ffi::AnyBuffer>(i); }
  template <class T = Half>
  const T* in(int i) const {
    return static_cast<const T*>(input(i).untyped_data());
  }
  template <class T = Half>
  T* out(int i) const {
    return static_cast<T*>(output(i).untyped_data());
  }
  Index dim(int i, int axis) const { return input(i).dimensions()[axis]; }

  // Calls visit with the first output, as float32 or bfloat16.
  template <class Visit>
  void with_output(const Visit& visit) const {
    output(0).element_type() == ffi::F32 ? visit(out<float>(0)) : visit(out(0));
  }
};

// x, matrices, sizes, first and perhaps scales → y. Settings: order.
void run_product(const Call& call) {
  Index rows = call.dim(0, 0), depth = call.dim(0, 1), width = call.output(0).dimensions()[1],
        count = call.dim(2, 0);
  Index first = std::clamp<Index>(*call.in<int32_t>(3), 0, call.dim(1, 0) - count);
  Matrices w{call.in(1), Order(call.settings[0]), first, depth, width};
  if (w.order == Order::kMxfp4) w.scales = call.in<uint8_t>(4);
  call.with_output(
      [&](auto* y) { product(call.in(0), w, groups_of(call.in<int32_t>(2), count, rows), y, rows); });
}

// matrices → strips. Settings: order, depth, width.
void run_to_strips(const Call& call) {
  to_strips(call.in(0), Order(call.settings[0]), call.out(0), call.dim(0, 0), call.settings[1],
            call.settings[2]);
}

// a, b, sizes → y.
void run_outer_product(const Call& call) {
  auto groups = groups_of(call.in<int32_t>(2), call.dim(2, 0), call.dim(0, 0));
  call.with_output(
      [&](auto* y) { outer_product(call.in(0), call.in(1), groups, y, call.dim(0, 1), call.dim(1, 1)); });
}

// q, k, v, positions, reach, sinks. Settings: window.
Attention attention_of(const Call& call) {
  return {call.in(0),          call.in(1),
          call.in(2),          call.in<int32_t>(3),
          call.in<int32_t>(4), call.dim(5, 0) ? call.in<float>(5) : nullptr,
          call.dim(0, 0),      call.dim(0, 1),
          call.dim(0, 2),      call.dim(1, 2),
          call.dim(0, 3),      call.dim(2, 3),
          call.settings[0],    {}};
}

// ... and perhaps cached k, cached v, layer, lengths, table → out, normalizers.
void run_attention(const Call& call) {
  Attention a = attention_of(call);
  if (call.inputs.size() > 6) {
    Index pages = call.dim(6, 1), size = call.dim(6, 3);
    Index start = std::clamp<Index>(*call.in<int32_t>(8), 0, call.dim(6, 0) - 1) * pages * a.kv_heads * size;
    a.cache = {call.in(6) + start * a.qk_dim,
               call.in(7) + start * a.v_dim,
               call.in<int32_t>(9),
               nullptr,
               pages,
               size};
    if (call.inputs.size() > 10) a.cache.table = call.in<int32_t>(10), a.cache.table_width = call.dim(10, 1);
  }
  attend(a, call.out(0), call.out<float>(1));
}

// ... out, d_out, normalizers → d_q, d_k, d_v, d_normalizers.
void run_attention_gradients(const Call& call) {
  attention_gradients(attention_of(call), {call.in(6), call.in(7), call.in<float>(8), call.out(0),
                                           call.out(1), call.out(2), call.out<float>(3)});
}

// logits, temperatures, top_k, top_p → probs, (peak, normalizer, entropy).
void run_filter(const Call& call) {
  Index width = call.dim(0, 1);
  for_each_row(call.dim(0, 0), width, [&](Index row) {
    call.out<Filtered>(1)[row] =
        filter(call.in<float>(0) + row * width, width, call.in<float>(1)[row], call.in<int32_t>(2)[row],
               call.in<float>(3)[row], call.out<float>(0) + row * width);
  });
}

// probs → bitmaps.
void run_bitmap(const Call& call) {
  Index width = call.dim(0, 1);
  for_each_row(call.dim(0, 0), width, [&](Index row) {
    to_bitmap(call.in<float>(0) + row * width, width, call.out<uint8_t>(0) + row * ceil_div(width, 8));
  });
}

// table, ids → rows.
void run_take_rows(const Call& call) {
  Index width = call.dim(0, 1);
  for_each_row(call.dim(1, 0), width, [&](Index row) {
    Index id = std::clamp<Index>(call.in<int32_t>(1)[row], 0, call.dim(0, 0) - 1);
    std::copy_n(call.in(0) + id * width, width, call.out(0) + row * width);
  });
}

// table, ids → sums.
void run_sum_rows(const Call& call) {
  Index rows = call.dim(0, 0), width = call.dim(0, 1), count = call.dim(1, 1);
  const int32_t* ids = call.in<int32_t>(1);
  for_each_row(call.dim(1, 0), count * width, [&, table = call.in(0), out = call.out<float>(0)](Index row) {
    sum_rows(table, rows, ids + row * count, count, out + row * width, width);
  });
}

// gate, up, scales → out.
void run_swiglu(const Call& call) {
  Index width = call.dim(0, 1);
  const Half *gate = call.in(0), *up = call.in(1);
  const float* scales = call.in<float>(2);
  for_each_row(call.dim(0, 0), width, [&, out = call.out(0)](Index row) {
    swiglu(gate + row * width, up + row * width, scales[row], out + row * width, width);
  });
}

// ... d_out → d_gate, d_up, d_scales.
void run_swiglu_gradients(const Call& call) {
  Index width = call.dim(0, 1);
  const Half *gate = call.in(0), *up = call.in(1), *d_out = call.in(3);
  const float* scales = call.in<float>(2);
  for_each_row(call.dim(0, 0), width,
               [&, d_gate = call.out(0), d_up = call.out(1), d_scales = call.out<float>(2)](Index row) {
                 Index at = row * width;
                 d_scales[row] = swiglu_gradients(gate + at, up + at, scales[row], d_out + at, d_gate + at,
                                                  d_up + at, width);
               });
}

// x, cos, sin → out. Settings: half, sign.
void run_rotate(const Call& call) {
  Index heads = call.dim(0, 1), dim = call.dim(0, 2);
  const float *cos = call.in<float>(1), *sin = call.in<float>(2);
  for_each_row(call.dim(0, 0), heads * dim, [&, x = call.in(0), out = call.out(0)](Index row) {
    Index at = row * heads * dim;
    rotate(x + at, cos + row * dim, sin + row * dim, call.settings[1], out + at, heads, dim,
           call.settings[0]);
  });
}

// x, w → y.
void run_exact_product(const Call& call) {
  Index depth = call.dim(1, 0), width = call.dim(1, 1);
  const float *x = call.in<float>(0), *w = call.in<float>(1);
  for_each_row(call.dim(0, 0), depth * width / 8, [&, y = call.out<float>(0)](Index row) {
    exact_product(x + row * depth, w, y + row * width, depth, width);
  });
}

// x, scale, eps → out, inverses.
void run_rms_norm(const Call& call) {
  Index width = call.dim(0, 1);
  const float *x = call.in<float>(0), *scale = call.in<float>(1), eps = *call.in<float>(2);
  for_each_row(call.dim(0, 0), width,
               [&, out = call.out<float>(0), inverses = call.out<float>(1)](Index row) {
                 inverses[row] = rms_norm(x + row * width, scale, eps, out + row * width, width);
               });
}

// x, scale, inverses, d_out → d_x, d_scale in parts.
void run_rms_norm_gradients(const Call& call) {
  Index rows = call.dim(0, 0), width = call.dim(0, 1), parts = call.output(1).dimensions()[0];
  const float *x = call.in<float>(0), *scale = call.in<float>(1), *inverses = call.in<float>(2),
              *d_out = call.in<float>(3);
  Pool::get().run(parts, [&, d_x = call.out<float>(0)](Index part) {
    float* d_scale = call.out<float>(1) + part * width;
    std::fill_n(d_scale, width, 0.f);
    for (Index row = part * rows / parts; row < (part + 1) * rows / parts; ++row) {
      rms_norm_gradients(x + row * width, scale, inverses[row], d_out + row * width, d_x + row * width,
                         d_scale, width);
    }
  });
}

const std::pair<std::string_view, void (*)(const Call&)> kKernels[] = {
    {"product", run_product},
    {"to_strips", run_to_strips},
    {"outer_product", run_outer_product},
    {"attention", run_attention},
    {"attention_gradients", run_attention_gradients},
    {"filter", run_filter},
    {"bitmap", run_bitmap},
    {"take_rows", run_take_rows},
    {"sum_rows", run_sum_rows},
    {"swiglu", run_swiglu},
    {"swiglu_gradients", run_swiglu_gradients},
    {"rotate", run_rotate},
    {"exact_product", run_exact_product},
    {"rms_norm", run_rms_norm},
    {"rms_norm_gradients", run_rms_norm_gradients},
};

ffi::Error dispatch(ffi::RemainingArgs inputs, ffi::RemainingRets outputs, std::string_view kernel,
                    ffi::Span<const int64_t> settings) try {
  for (auto [name, run] : kKernels) {
    if (name == kernel) return run({inputs, outputs, settings}), ffi::Error::Success();
  }
  return ffi::Error::InvalidArgument("no such kernel");
} catch (const std::bad_alloc&) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "out of memory in a CPU kernel");
}

}  // namespace
}  // namespace mimo

XLA_FFI_DEFINE_HANDLER_SYMBOL(MimoKernel, mimo::dispatch,
                              xla::ffi::Ffi::Bind()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("kernel")
                                  .Attr<xla::ffi::Span<const int64_t>>("settings"));
