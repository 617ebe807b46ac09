// The entry points that XLA calls. They use its C interface, which compiles far faster than ffi.h.
//
// Under vmap every buffer gains the same number of leading axes, of size 1 where it is shared.
#include "layer.h"
#include "normal.h"
#include "threads.h"

#define DRAWS_PER_TASK (4 * STRETCH)
#define ACTIVATION_WORK 12  // about as costly as this many multiply-adds
#define DRAW_WORK 100

// XLA first calls a handler to ask which version of the interface it was built for.
static int answers_version_query(XLA_FFI_CallFrame *frame) {
  // The type of extension_start goes unnamed, as its name depends on the version of JAX.
  if (!frame->extension_start || frame->extension_start->type != XLA_FFI_Extension_Metadata)
    return 0;
  XLA_FFI_Metadata *metadata = ((XLA_FFI_Metadata_Extension *)frame->extension_start)->metadata;
  metadata->api_version = (XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, NULL,
                                                XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
  metadata->traits = 0;
  return 1;
}

static XLA_FFI_Error *out_of_memory(const XLA_FFI_CallFrame *frame) {
  XLA_FFI_Error_Create_Args args = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, NULL,
                                    "measureflow's kernel ran out of memory",
                                    XLA_FFI_Error_Code_RESOURCE_EXHAUSTED};
  return frame->api->XLA_FFI_Error_Create(&args);
}

static int32_t attribute(const XLA_FFI_CallFrame *frame, const char *name) {
  for (int64_t i = 0; i < frame->attrs.size; i++) {
    const XLA_FFI_ByteSpan *found = frame->attrs.names[i];
    if (found->len == strlen(name) && !memcmp(found->ptr, name, found->len))
      return *(int32_t *)((XLA_FFI_Scalar *)frame->attrs.attrs[i])->value;
  }
  return 0;
}

static int64_t size_of_axes(const XLA_FFI_Buffer *buffer, int64_t from, int64_t to) {
  int64_t size = 1;
  for (int64_t axis = from; axis < to; axis++) size *= buffer->dims[axis];
  return size;
}

// The buffers of a call, in the order of their bits in the attribute "present". Others are NULL.
enum slot { OWN = 0, OTHER = 4, KEPT = 8, INNER_RESULT, OUTER_RESULT, KEEP, SLOTS };

typedef struct {
  const XLA_FFI_Buffer *buffers[SLOTS], *result;
  int64_t batch_rank, tasks_per_layer;
  enum activation activation;
} LayerCall;

static real *batch_member(const LayerCall *call, int slot, int64_t member) {
  const XLA_FFI_Buffer *buffer = call->buffers[slot];
  if (!buffer) return NULL;
  int64_t offset = 0, stride = size_of_axes(buffer, call->batch_rank, buffer->rank);
  for (int64_t axis = call->batch_rank - 1; axis >= 0; axis--) {
    if (buffer->dims[axis] > 1) offset += member % call->result->dims[axis] * stride;
    member /= call->result->dims[axis], stride *= buffer->dims[axis];
  }
  return (real *)buffer->data + offset;
}

static Side side_of(const LayerCall *call, int first, int64_t member) {
  return (Side){batch_member(call, first, member), batch_member(call, first + 1, member),
                batch_member(call, first + 2, member), batch_member(call, first + 3, member),
                call->buffers[first]->dims[call->batch_rank]};
}

static Layer layer_of(const LayerCall *call, int64_t member) {
  return (Layer){.own = side_of(call, OWN, member),
                 .other = side_of(call, OTHER, member),
                 .inner_size = call->buffers[OTHER]->dims[call->batch_rank + 1],
                 .outer_size = call->buffers[OTHER + 1]->dims[call->batch_rank + 1],
                 .activation = call->activation,
                 .parts = call->result->dims[call->batch_rank],
                 .inner_result = batch_member(call, INNER_RESULT, member),
                 .outer_result = batch_member(call, OUTER_RESULT, member),
                 .keep = batch_member(call, KEEP, member),
                 .kept = batch_member(call, KEPT, member)};
}

static void run_layer_task(const void *job, int64_t index, void *scratch) {
  const LayerCall *call = job;
  const Layer layer = layer_of(call, index / call->tasks_per_layer);
  layer_task(&layer, index % call->tasks_per_layer, scratch);
}

XLA_FFI_Error *measureflow_layer(XLA_FFI_CallFrame *frame) {
  if (answers_version_query(frame)) return NULL;
  LayerCall call = {.result = frame->rets.rets[0], .activation = attribute(frame, "activation")};
  const int32_t present = attribute(frame, "present");
  void **arguments = frame->args.args, **results = frame->rets.rets;
  for (int slot = 0; slot < SLOTS; slot++)
    if (present >> slot & 1) call.buffers[slot] = slot < INNER_RESULT ? *arguments++ : *results++;
  call.batch_rank = call.result->rank - 3;
  const int64_t members = size_of_axes(call.result, 0, call.batch_rank);
  if (members == 0) return NULL;
  const Layer layer = layer_of(&call, 0);
  call.tasks_per_layer = layer_tasks(&layer);
  const double pairs = (double)members * layer.own.count * layer.other.count;
  const int done = parallel_for(frame, run_layer_task, &call, members * call.tasks_per_layer,
                                layer_scratch_bytes(&layer),
                                pairs * (layer.inner_size + layer.outer_size + ACTIVATION_WORK));
  return done ? NULL : out_of_memory(frame);
}

typedef struct {
  const uint32_t *keys;
  real *draws;
  int64_t draws_per_key, tasks_per_key;
} NormalCall;

static void run_normal_task(const void *job, int64_t index, void *scratch) {
  (void)scratch;
  const NormalCall *call = job;
  const int64_t key = index / call->tasks_per_key;
  const int64_t first = index % call->tasks_per_key * DRAWS_PER_TASK;
  normal_draws(call->keys + 2 * key, first, smaller(DRAWS_PER_TASK, call->draws_per_key - first),
               call->draws + key * call->draws_per_key + first);
}

XLA_FFI_Error *measureflow_normal(XLA_FFI_CallFrame *frame) {
  if (answers_version_query(frame)) return NULL;
  const XLA_FFI_Buffer *keys = frame->args.args[0], *draws = frame->rets.rets[0];
  const int64_t key_count = size_of_axes(keys, 0, keys->rank - 1);
  const int64_t each = size_of_axes(draws, keys->rank - 1, draws->rank);
  const NormalCall call = {keys->data, draws->data, each, ceil_div(each, DRAWS_PER_TASK)};
  const int done = parallel_for(frame, run_normal_task, &call, key_count * call.tasks_per_key, 0,
                                (double)key_count * each * DRAW_WORK);
  return done ? NULL : out_of_memory(frame);
}
