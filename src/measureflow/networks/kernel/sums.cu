// The sums on an NVIDIA GPU. A library is built for one of LAYER, PAIRS and SOFTMIN, and for inner
// and outer vectors of one size each, so that a member lives in registers.
//
// A thread holds a few members of the own side, while the other side streams through shared memory.
// Each part of that side has its own partial result, so there are no atomics and the bits repeat.
#define ON_GPU
#include "activations.h"
#include "call.h"

#ifndef LAUNCH  // A test runs the kernels on the host.
#define LAUNCH(kernel, grid, threads, stream, sum) kernel<<<grid, threads, 0, stream>>>(sum)
#endif

constexpr int D = INNER_SIZE, K = OUTER_SIZE;
constexpr int THREADS = 128, TILE = 64;
constexpr int RUN = 8 * TILE;  // terms added up in registers; a longer run would gather rounding

template <bool TANGENTS>
struct alignas(16) Member {  // aligned, so that shared memory is read 16 bytes at a time
  static constexpr int SIZE = (1 + TANGENTS) * (D + K);
  real numbers[SIZE];

  __device__ real inner(int c) const { return numbers[c]; }
  __device__ real outer(int c) const { return numbers[D + c]; }
  __device__ real inner_tangent(int c) const { return TANGENTS ? numbers[SIZE - D - K + c] : 0; }
  __device__ real outer_tangent(int c) const { return TANGENTS ? numbers[SIZE - K + c] : 0; }

  static __device__ real read(const Side &side, int64_t row, int index) {
    const int c = index % (D + K);
    const real *inner = index < D + K ? side.inner : side.inner_tangent;
    const real *outer = index < D + K ? side.outer : side.outer_tangent;
    if (c < D) return inner ? inner[row * D + c] : 0;
    return outer ? outer[row * K + c - D] : 0;
  }
};

// Where a member's results go. They lie a side's length apart, so that a warp writes them together.
struct Results {
  real *inner, *outer;
  int64_t stride;
};

#ifdef SOFTMIN
// As softmin.h.
template <bool INNER, bool TANGENTS>
struct Totals {
  static constexpr int COLUMNS = 2;
  real top = LOWEST, total = 0, gaps[D] = {};

  __device__ void add(const Member<TANGENTS> &own, const Member<TANGENTS> &other, real) {
    real square = 0;
    UNROLLED for (int c = 0; c < D; c++)
      square += (own.inner(c) - other.inner(c)) * (own.inner(c) - other.inner(c));
    const real z = other.outer(0) - square / 2;
    const real ratio = exp2_of(magnitude(z - top) * -LOG2_E);  // the smaller term over the greater
    const real fade = z > top ? ratio : 1, share = z > top ? 1 : ratio;
    top = z > top ? z : top, total = total * fade + share;
    UNROLLED for (int c = 0; c < D * INNER; c++)
      gaps[c] = gaps[c] * fade + share * (own.inner(c) - other.inner(c));
  }

  // The top stays, so what is already stored can only fade.
  __device__ void flush(Results to, bool first) {
    const real fade = first ? 0 : exp2_of((to.outer[0] - top) * LOG2_E);
    to.outer[0] = top, to.outer[to.stride] = total + (first ? 0 : fade * to.outer[to.stride]);
    total = 0;
    UNROLLED for (int c = 0; c < D * INNER; c++) {
      to.inner[c * to.stride] = gaps[c] + (first ? 0 : fade * to.inner[c * to.stride]);
      gaps[c] = 0;
    }
  }
};
#else
// As layer.h and pairs.h.
template <bool INNER, bool TANGENTS>
struct Totals {
  static constexpr int COLUMNS = K;
  real inner[D] = {}, outer[K] = {};

  __device__ void add(const Member<TANGENTS> &own, const Member<TANGENTS> &other, real rate) {
    real way[D], way_tangent[D];  // the direction in which z grows
    real z = -0.0, dz = -0.0, gain = -0.0, dgain = -0.0;  // adding to +0 would cost an instruction
    UNROLLED for (int c = 0; c < D; c++) {
#ifdef PAIRS
      way[c] = own.inner(c) - other.inner(c);
      way_tangent[c] = own.inner_tangent(c) - other.inner_tangent(c);
      z += way[c] * way[c], dz += way[c] * way_tangent[c];
#else
      way[c] = other.inner(c), way_tangent[c] = other.inner_tangent(c);
      z += own.inner(c) * way[c];
      dz += own.inner_tangent(c) * way[c] + own.inner(c) * way_tangent[c];
#endif
    }
#ifdef PAIRS
    z *= rate, dz *= 2 * rate;
#endif
    if (ACTIVATION == SIN_COS) reduce_large_angles(&z, 1);
    const Jet at = chosen_jet(z);
    UNROLLED for (int c = 0; c < K; c++) {
      gain += own.outer(c) * other.outer(c);
      dgain += own.outer_tangent(c) * other.outer(c) + own.outer(c) * other.outer_tangent(c);
      outer[c] += TANGENTS ? at.slope * dz * other.outer(c) + at.value * other.outer_tangent(c)
                           : at.value * other.outer(c);
    }
    const real pull = at.slope * gain, dpull = at.slope * dgain + at.curvature * dz * gain;
    UNROLLED for (int c = 0; c < D * INNER; c++)
      inner[c] += TANGENTS ? dpull * way[c] + pull * way_tangent[c] : pull * way[c];
  }

  __device__ void flush(Results to, bool first) {
    UNROLLED for (int c = 0; c < D * INNER; c++)
      to.inner[c * to.stride] = inner[c] + (first ? 0 : to.inner[c * to.stride]), inner[c] = 0;
    UNROLLED for (int c = 0; c < K && to.outer; c++)
      to.outer[c * to.stride] = outer[c] + (first ? 0 : to.outer[c * to.stride]), outer[c] = 0;
  }
};
#endif

// How many members a thread holds. Each one that it holds shares the reads of the other side.
template <bool INNER, bool TANGENTS>
constexpr int REGISTERS = BITS / 32 * (1 + INNER + TANGENTS) * (D + K);
template <bool INNER, bool TANGENTS>
constexpr int ROWS = REGISTERS<INNER, TANGENTS> <= 26 ? 4 : REGISTERS<INNER, TANGENTS> <= 64 ? 2 : 1;

template <bool INNER, bool TANGENTS>
__global__ void __launch_bounds__(THREADS) add_up(const Sum sum) {
  using One = Member<TANGENTS>;
  using Total = Totals<INNER, TANGENTS>;
  constexpr int HELD = ROWS<INNER, TANGENTS>, FITS = 32768 / sizeof(One) < TILE ? TILE / 4 : TILE;
  __shared__ One tile[FITS];
  One own[HELD];
  Total totals[HELD];
  const int64_t count = sum.own.count, part = blockIdx.y;
  const int64_t first = (int64_t)blockIdx.x * THREADS * HELD + threadIdx.x;
  const real rate = sum.rate ? *sum.rate : 1;
  UNROLLED for (int r = 0; r < HELD; r++) {
    const int64_t row = first + r * THREADS < count ? first + r * THREADS : count - 1;
    UNROLLED for (int i = 0; i < One::SIZE; i++) own[r].numbers[i] = One::read(sum.own, row, i);
  }

  const int64_t from = sum.other.count * part / sum.parts;
  const int64_t end = sum.other.count * (part + 1) / sum.parts;
  for (int64_t start = from; start < end; start += FITS) {
    const int rows = end - start < FITS ? end - start : FITS;
    __syncthreads();
    for (int i = threadIdx.x; i < rows * One::SIZE; i += THREADS)
      tile[i / One::SIZE].numbers[i % One::SIZE] =
          One::read(sum.other, start + i / One::SIZE, i % One::SIZE);
    __syncthreads();
#pragma unroll 2
    for (int j = 0; j < rows; j++) {
      const One other = tile[j];
      UNROLLED for (int r = 0; r < HELD; r++) totals[r].add(own[r], other, rate);
    }
    if ((start + FITS - from) % RUN != 0 && start + FITS < end) continue;
    UNROLLED for (int r = 0; r < HELD; r++) {
      const int64_t row = first + r * THREADS;
      real *inner = INNER ? sum.inner_result + part * D * count + row : NULL;
      real *outer = sum.outer_result ? sum.outer_result + part * Total::COLUMNS * count + row : NULL;
      if (row < count) totals[r].flush({inner, outer, count}, start - from < RUN);
    }
  }
}

template <bool INNER, bool TANGENTS>
static void launch(const Sum &sum, cudaStream_t stream) {
  const int64_t each = THREADS * ROWS<INNER, TANGENTS>;
  const dim3 grid((sum.own.count + each - 1) / each, sum.parts);
  const auto kernel = add_up<INNER, TANGENTS>;
  LAUNCH(kernel, grid, THREADS, stream, sum);
}

// Why the driver cannot run this library, or NULL if it can.
extern "C" const char *measureflow_obstacle() {
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, add_up<false, false>);
  return error == cudaSuccess ? NULL : cudaGetErrorString(error);
}

extern "C" XLA_FFI_Error *measureflow_handler(XLA_FFI_CallFrame *frame) {
  if (answers_version_query(frame)) return NULL;
  void *stream = NULL;
#ifdef __CUDACC__
  XLA_FFI_Stream_Get_Args args = {XLA_FFI_Stream_Get_Args_STRUCT_SIZE, NULL, frame->ctx, NULL};
  if (XLA_FFI_Error *error = frame->api->XLA_FFI_Stream_Get(&args)) return error;
  stream = args.stream;
#endif
  const Call call = call_of(frame);
  for (int64_t member = 0; member < call.members; member++) {
    const Sum sum = sum_of(&call, member);
    auto chosen = sum.inner_result ? launch<true, false> : launch<false, false>;
#ifndef SOFTMIN
    if (has_tangents(&sum)) chosen = sum.inner_result ? launch<true, true> : launch<false, true>;
#endif
    chosen(sum, (cudaStream_t)stream);
  }
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? NULL : failure(frame, cudaGetErrorString(error));
}
