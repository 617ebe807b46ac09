// A parallel loop on XLA's own thread pool. A second pool would fight it for the cores.
//
// The caller works through the tasks itself, and waits only for those that a helper has already
// begun. So it cannot deadlock, even if the pool is busy and no helper ever starts.
#pragma once
#include <fenv.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "vectors.h"
#include "xla/ffi/api/c_api.h"

// Below this many multiply-adds for each thread, waking a helper costs more than it saves.
#define WORK_PER_THREAD 500000

typedef void Task(const void *job, int64_t index, void *scratch);

// On the heap, and freed by its last holder: a helper may start after the caller has returned.
typedef struct {
  Task *task;
  const void *job;
  int64_t count, scratch_bytes;
  fenv_t rounding;
  _Atomic int64_t next, finished, holders;
} Loop;

static void work_on(Loop *loop) {
  void *scratch;
  if (loop->next >= loop->count || posix_memalign(&scratch, 64, loop->scratch_bytes + 64)) return;
  int64_t done = 0;
  for (int64_t index; (index = loop->next++) < loop->count; done++)
    loop->task(loop->job, index, scratch);
  loop->finished += done;
  free(scratch);
}

static void release(Loop *loop) {
  if (--loop->holders == 0) free(loop);
}

static void help(void *data) {
  Loop *loop = data;
  fenv_t own;  // Threads must agree on flushing tiny numbers to zero, or the bits would vary.
  fegetenv(&own);
  fesetenv(&loop->rounding);
  work_on(loop);
  fesetenv(&own);
  release(loop);
}

static int failed(const XLA_FFI_Api *api, XLA_FFI_Error *error) {
  XLA_FFI_Error_Destroy_Args args = {XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, NULL, error};
  if (error) api->XLA_FFI_Error_Destroy(&args);
  return error != NULL;
}

static int64_t pool_size(const XLA_FFI_CallFrame *frame) {
  int64_t threads = 1;
  XLA_FFI_ThreadPool_NumThreads_Args args = {XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE, NULL,
                                             frame->ctx, &threads};
  return failed(frame->api, frame->api->XLA_FFI_ThreadPool_NumThreads(&args)) ? 1 : threads;
}

// Runs tasks 0 to count - 1, which do `work` multiply-adds in all. False if memory ran out.
static int parallel_for(const XLA_FFI_CallFrame *frame, Task *task, const void *job, int64_t count,
                        int64_t scratch_bytes, double work) {
  Loop *loop = malloc(sizeof *loop);
  if (!loop) return 0;
  *loop = (Loop){.task = task, .job = job, .count = count, .scratch_bytes = scratch_bytes};
  loop->holders = 1;
  fegetenv(&loop->rounding);
  const int64_t threads = smaller(smaller(pool_size(frame), count), work / WORK_PER_THREAD);
  for (int64_t helper = 1; helper < threads; helper++) {
    XLA_FFI_ThreadPool_Schedule_Args args = {XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, NULL,
                                             frame->ctx, help, loop};
    loop->holders++;
    if (failed(frame->api, frame->api->XLA_FFI_ThreadPool_Schedule(&args))) loop->holders--;
  }
  work_on(loop);
  // If the caller got no scratch memory, it closes the loop and waits for the tasks under way.
  const int64_t begun = smaller(atomic_exchange(&loop->next, count), count);
  while (loop->finished < begun) sched_yield();
  release(loop);
  return begun == count;
}
