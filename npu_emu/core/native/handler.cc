// What XLA calls, and what `ctypes` finds in the library.

#include <memory>

#include "product.h"
#include "schedule.h"
#include "xla/ffi/api/ffi.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace npu_emu {
namespace {

namespace ffi = xla::ffi;

// The buffer is [items, rows, columns], and an axis of length 1 is broadcast.
Matrices MatricesIn(const ffi::AnyBuffer& buffer, int32_t type = 0, int32_t least_exponent = 0) {
  const auto sizes = buffer.dimensions();
  return {buffer.untyped_data(),
          static_cast<Type>(type),
          sizes[0] > 1 ? sizes[1] * sizes[2] : 0,
          sizes[1] > 1 ? sizes[2] : 0,
          sizes[2] > 1 ? 1 : 0,
          least_exponent};
}

// `native/__init__.py` is the only caller, and has checked the shapes and the numbers.
ffi::Error Multiply(ffi::ThreadPool pool, ffi::AnyBuffer left, ffi::AnyBuffer right,
                    ffi::AnyBuffer start, ffi::Result<ffi::AnyBuffer> result,
                    ffi::Span<const int32_t> accumulator, ffi::Span<const int32_t> types,
                    ffi::Span<const int32_t> least_exponents, int32_t kernel, int32_t threads) {
  static const auto kernels = UsableKernels();
  const auto sizes = result->dimensions();
  const Product product = {
      sizes[0],
      sizes[1],
      left.dimensions()[2],
      sizes[2],
      MatricesIn(left, types[0], least_exponents[0]),
      MatricesIn(right, types[1], least_exponents[1]),
      MatricesIn(start),
      MatricesIn(*result),
      {accumulator[0], accumulator[1], static_cast<Rounding>(accumulator[2]), accumulator[3],
       accumulator[4]}};
  if (kernel >= int32_t(kernels.size()))  // Compiled code may have come from another machine.
    return ffi::Error::InvalidArgument("This processor lacks the Cube kernel's instruction set.");

  const int64_t most = threads ? threads : std::max<int64_t>(pool.num_threads(), 1);
  const auto schedule = std::make_shared<Schedule>(*kernels[kernel], product, most);
  for (int64_t helper = 1; helper < schedule->threads(); ++helper)
    pool.Schedule([schedule] { schedule->Work(); });
  schedule->Work();
  if (schedule->Wait()) return ffi::Error::Success();
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "The Cube kernel is out of memory.");
}

}  // namespace
}  // namespace npu_emu

EXPORT XLA_FFI_Error* NpuEmuCube(XLA_FFI_CallFrame*);

XLA_FFI_DEFINE_HANDLER_SYMBOL(NpuEmuCube, npu_emu::Multiply,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Ret<xla::ffi::AnyBuffer>()
                                  .Attr<xla::ffi::Span<const int32_t>>("accumulator")
                                  .Attr<xla::ffi::Span<const int32_t>>("types")
                                  .Attr<xla::ffi::Span<const int32_t>>("least_exponents")
                                  .Attr<int32_t>("kernel")
                                  .Attr<int32_t>("threads"));

// The name of the processor's instruction set with this number, or null after the last.
EXPORT const char* NpuEmuInstructionSet(int32_t index) {
  const auto kernels = npu_emu::UsableKernels();
  return index < int32_t(kernels.size()) ? kernels[index]->instruction_set : nullptr;
}
