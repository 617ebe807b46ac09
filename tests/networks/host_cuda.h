// Enough of CUDA to run sums.cu on the host: a thread for each of a block's, and real barriers.
#include <barrier>
#include <thread>
#include <vector>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static

struct dim3 {
  unsigned x, y;
  dim3(unsigned x = 0, unsigned y = 0) : x(x), y(y) {}
};
static thread_local dim3 threadIdx, blockIdx;
static std::barrier<> *barrier;
static void __syncthreads() { barrier->arrive_and_wait(); }

typedef void *cudaStream_t;
enum cudaError_t { cudaSuccess };
struct cudaFuncAttributes {};
static cudaError_t cudaGetLastError() { return cudaSuccess; }
static const char *cudaGetErrorString(cudaError_t) { return ""; }
static cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *, auto) { return cudaSuccess; }

#define LAUNCH(kernel, grid, threads, stream, sum) launch_on_host(kernel, grid, threads, sum)
static void launch_on_host(auto kernel, dim3 grid, int threads, const auto &sum) {
  std::barrier<> shared(threads);
  barrier = &shared;
  std::vector<std::jthread> running;
  for (int thread = 0; thread < threads; thread++)
    running.emplace_back([&, thread] {
      threadIdx = dim3(thread);
      for (unsigned block = 0; block < grid.x * grid.y; block++) {
        blockIdx = dim3(block % grid.x, block / grid.x);
        kernel(sum);
        __syncthreads();
      }
    });
}
