// What XLA calls, and what `ctypes` finds in the library.

#include <memory>
#include <system_error>
#include <thread>

#include "product.h"
#include "schedule.h"
#include "vector_unit.h"
#include "xla/ffi/api/ffi.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace npu_emu {
namespace {

namespace ffi = xla::ffi;

const auto kKernels = UsableKernels();

// Whether this processor lacks a kernel, as it may if the caller was compiled on another machine.
bool Lacks(int32_t kernel) { return kernel >= int32_t(kKernels.size()); }
const char kLacking[] = "This processor lacks the native kernel's instruction set.";

// Returns false if memory ran out.
bool Reduce(int32_t kernel, const Tree& tree, const void* from, void* to) {
  const std::unique_ptr<float[]> scratch(new (std::nothrow) float[TreeScratch(tree)]);
  const KeepingSubnormals ieee;
  if (scratch) kKernels[kernel]->vector_unit->reduce(tree, from, to, scratch.get());
  return bool(scratch);
}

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

// `native/cube.py` is the only caller, and has checked the shapes and the numbers.
ffi::Error Multiply(ffi::ThreadPool pool, ffi::AnyBuffer left, ffi::AnyBuffer right,
                    ffi::AnyBuffer start, ffi::Result<ffi::AnyBuffer> result,
                    ffi::Span<const int32_t> accumulator, ffi::Span<const int32_t> types,
                    ffi::Span<const int32_t> least_exponents, int32_t kernel, int32_t threads) {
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
  if (Lacks(kernel)) return ffi::Error::InvalidArgument(kLacking);

  const int64_t most = threads ? threads : std::max<int64_t>(pool.num_threads(), 1);
  const auto schedule = std::make_shared<Schedule>(*kKernels[kernel], product, most);
  for (int64_t helper = 1; helper < schedule->threads(); ++helper)
    pool.Schedule([schedule] { schedule->Work(); });
  schedule->Work();
  if (schedule->Wait()) return ffi::Error::Success();
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "The Cube kernel is out of memory.");
}

ffi::Error ReduceBuffer(ffi::Buffer<ffi::F64> x, ffi::ResultBuffer<ffi::F64> result, int32_t format,
                        int32_t multiplies, int32_t saturates, int32_t kernel) {
  if (Lacks(kernel)) return ffi::Error::InvalidArgument(kLacking);
  const auto sizes = x.dimensions();
  const Tree tree = {Type::kFloat64, Type(format), multiplies, saturates,
                     sizes[0],       sizes[1],     sizes[2]};
  if (Reduce(kernel, tree, x.untyped_data(), result->untyped_data())) return ffi::Error::Success();
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "The summing tree is out of memory.");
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

EXPORT XLA_FFI_Error* NpuEmuTree(XLA_FFI_CallFrame*);

XLA_FFI_DEFINE_HANDLER_SYMBOL(NpuEmuTree, npu_emu::ReduceBuffer,
                              xla::ffi::Ffi::Bind()
                                  .Arg<xla::ffi::Buffer<xla::ffi::F64>>()
                                  .Ret<xla::ffi::Buffer<xla::ffi::F64>>()
                                  .Attr<int32_t>("format")
                                  .Attr<int32_t>("multiplies")
                                  .Attr<int32_t>("saturates")
                                  .Attr<int32_t>("kernel"));

// The functions below are called from Python through `ctypes`.
using namespace npu_emu;

// The name of the processor's instruction set with this number, or null after the last.
EXPORT const char* NpuEmuInstructionSet(int32_t kernel) {
  return Lacks(kernel) ? nullptr : kKernels[kernel]->instruction_set;
}

// Multiplies with threads that last only as long as the call, so that a forked child lacks none.
EXPORT bool NpuEmuMultiply(int32_t kernel, const Product* product, int64_t threads) {
  Schedule schedule(*kKernels[kernel], *product, threads);
  std::vector<std::thread> helpers;
  helpers.reserve(schedule.threads());
  try {
    while (int64_t(helpers.size()) + 1 < schedule.threads())
      helpers.emplace_back([&schedule] { schedule.Work(); });
  } catch (const std::system_error&) {  // Fewer threads give the same bits.
  }
  schedule.Work();
  for (std::thread& helper : helpers) helper.join();
  return schedule.Wait();
}

EXPORT bool NpuEmuReduce(int32_t kernel, const Tree* tree, const void* from, void* to) {
  return Reduce(kernel, *tree, from, to);
}

EXPORT int32_t NpuEmuRound(int32_t kernel, const Narrowing* how, const void* from, void* to,
                           int64_t count) {
  return kKernels[kernel]->vector_unit->round(*how, from, to, count);
}

EXPORT void NpuEmuWiden(int32_t kernel, Type type, const uint16_t* from, float* to, int64_t count) {
  kKernels[kernel]->vector_unit->widen(type, from, to, count);
}

EXPORT void NpuEmuScan(int32_t kernel, Type type, const void* from, int64_t count, Magnitudes* to) {
  *to = kKernels[kernel]->vector_unit->scan(type, from, count);
}
