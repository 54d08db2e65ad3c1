// depute's C interface: the library that runs artifacts, and the tables of a plugin. This file is generated.
//
// Errors: a function gives DEPUTE_STATUS_OK, or a code and a message in depute_last_error(). A null pointer is an error
// unless the function says otherwise, and freeing null does nothing. No function unwinds.
// Ownership: the caller frees each handle once, in any order. A pointer that is passed in is borrowed for that call, and
// one that is given out lasts as long as its function says.
// Threads: a session serves one thread at a time, and the other handles any number. A handle must not be freed while
// another thread is using it.

#ifndef DEPUTE_H
#define DEPUTE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// What borrowed memory must be aligned to.
#define DEPUTE_ALIGNMENT 64

// Stands where there is no node. Nodes are numbered from zero, in an order in which they can run.
#define DEPUTE_NO_NODE 4294967295

// The version of `DeputePlugin` and `DeputeHost`. Fields that are added at their ends do not change it.
#define DEPUTE_PLUGIN_VERSION 1

// A size that is known only at run time.
#define DEPUTE_DYNAMIC -1

// How a call ended. Later releases may add codes.
typedef enum DeputeStatus {
  // It worked.
  DEPUTE_STATUS_OK = 0,
  // A null pointer, or a position or a count that is out of range.
  DEPUTE_STATUS_ARGUMENT = 1,
  // The tensors or the names do not fit the model.
  DEPUTE_STATUS_INPUT = 2,
  // A file could not be read.
  DEPUTE_STATUS_IO = 3,
  // The bytes are no artifact, or not a whole one.
  DEPUTE_STATUS_DAMAGED = 4,
  // The artifact needs a later release, a plugin or a kernel that is not here.
  DEPUTE_STATUS_UNSUPPORTED = 5,
  // A plugin could not be loaded, or a delegate failed.
  DEPUTE_STATUS_BACKEND = 6,
  // The model failed, for instance on an index that is out of range.
  DEPUTE_STATUS_FAILED = 7,
  // An earlier failure left the state incomplete. Reset the session.
  DEPUTE_STATUS_STATE_LOST = 8,
  // Another thread is using the session.
  DEPUTE_STATUS_BUSY = 9,
  // The model has run, but a buffer is too small for its output. `depute_session_output` has the outputs.
  DEPUTE_STATUS_BUFFER_TOO_SMALL = 10,
  // A fault of depute's own.
  DEPUTE_STATUS_INTERNAL = 11,
} DeputeStatus;

// The type of a tensor's elements.
typedef enum DeputeDtype {
  // One byte, which is 0 or 1.
  DEPUTE_DTYPE_BOOL = 1,
  DEPUTE_DTYPE_U8 = 2,
  DEPUTE_DTYPE_I8 = 3,
  DEPUTE_DTYPE_I16 = 4,
  DEPUTE_DTYPE_I32 = 5,
  DEPUTE_DTYPE_I64 = 6,
  DEPUTE_DTYPE_F16 = 7,
  DEPUTE_DTYPE_BF16 = 8,
  DEPUTE_DTYPE_F32 = 9,
  DEPUTE_DTYPE_F64 = 10,
  DEPUTE_DTYPE_U16 = 11,
  DEPUTE_DTYPE_U32 = 12,
  DEPUTE_DTYPE_U64 = 13,
} DeputeDtype;

// What a node does.
typedef enum DeputeNodeKind {
  // A value that the caller passes.
  DEPUTE_NODE_KIND_INPUT = 1,
  // A weight.
  DEPUTE_NODE_KIND_CONSTANT = 2,
  // A weight that the model writes to. A region gets it as an input.
  DEPUTE_NODE_KIND_STATE = 3,
  // An op.
  DEPUTE_NODE_KIND_CALL = 4,
  // One result of its operand, which has several.
  DEPUTE_NODE_KIND_GET_ITEM = 5,
  // A region that has been compiled.
  DEPUTE_NODE_KIND_DELEGATE = 6,
} DeputeNodeKind;

// Which field of a `DeputeArgument` holds its value.
typedef enum DeputeArgumentKind {
  // Python's `None`.
  DEPUTE_ARGUMENT_KIND_NONE = 1,
  // `integer`, which is 0 or 1.
  DEPUTE_ARGUMENT_KIND_BOOL = 2,
  // `integer`.
  DEPUTE_ARGUMENT_KIND_INT = 3,
  // `number`.
  DEPUTE_ARGUMENT_KIND_FLOAT = 4,
  // `text`.
  DEPUTE_ARGUMENT_KIND_STRING = 5,
  // `integer`, which is a `DeputeDtype`.
  DEPUTE_ARGUMENT_KIND_DTYPE = 6,
  // `node`.
  DEPUTE_ARGUMENT_KIND_NODE = 7,
  // `items`.
  DEPUTE_ARGUMENT_KIND_LIST = 8,
  // An integer that is known only at run time. `text` has its formula.
  DEPUTE_ARGUMENT_KIND_SIZE = 9,
  // The body of a control-flow op, or anything else that has no C form.
  DEPUTE_ARGUMENT_KIND_OTHER = 10,
} DeputeArgumentKind;

// Which elements share a scale and a zero point.
typedef enum DeputeGranularity {
  // All of them.
  DEPUTE_GRANULARITY_TENSOR = 1,
  // Those with one position along `axis`.
  DEPUTE_GRANULARITY_CHANNEL = 2,
  // Each row along the last dim.
  DEPUTE_GRANULARITY_TOKEN = 3,
  // Each run of `group_size` elements along the last dim.
  DEPUTE_GRANULARITY_GROUP = 4,
  // A kind from a later release.
  DEPUTE_GRANULARITY_OTHER = 5,
} DeputeGranularity;

// The session that is running a delegate.
typedef struct DeputeContext DeputeContext;

// A graph, for the length of a hook. So is all that is read from it.
typedef struct DeputeGraph DeputeGraph;

// A loaded artifact: its weights and its plans. Any thread may use it.
typedef struct DeputeModule DeputeModule;

// What one call of `compile` makes.
typedef struct DeputeOutput DeputeOutput;

// The CPU backend and some plugins. Any thread may use it.
typedef struct DeputeRuntime DeputeRuntime;

// The memory, state and threads of one caller. Any thread may use it, but only one at a time.
typedef struct DeputeSession DeputeSession;

// The claims of one call of `partition`.
typedef struct DeputeTags DeputeTags;

// What is known of a tensor before it is computed.
typedef struct DeputeTensorType {
  // The name of the node or the input that gives it.
  const char *name;
  // A `DeputeDtype`.
  uint32_t dtype;
  // The number of dims.
  size_t rank;
  // Each is a size, or `DEPUTE_DYNAMIC`.
  const int64_t *shape;
} DeputeTensorType;

// One way to call a model. An integer is a 0-dim i64 tensor, and a complex tensor has a last dim of two.
typedef struct DeputeMethod {
  // A lone program's is `forward`.
  const char *name;
  // In the order in which they are passed.
  const struct DeputeTensorType *inputs;
  // For each input, whether the model writes to it.
  const bool *is_written;
  // How many inputs there are.
  size_t input_count;
  // Flattened.
  const struct DeputeTensorType *outputs;
  // How many there are.
  size_t output_count;
} DeputeMethod;

// A dense tensor in row-major order. It owns nothing.
typedef struct DeputeTensor {
  // A `DeputeDtype`.
  uint32_t dtype;
  // The number of dims.
  size_t rank;
  // It may be null if there are no dims.
  const size_t *shape;
  // Aligned for its dtype. It may be null if there are no bytes.
  void *data;
  // The number of elements times the size of one.
  size_t bytes;
} DeputeTensor;

// Memory of the caller's that an output is copied to.
typedef struct DeputeBuffer {
  // Null, with no capacity, if this output is not wanted.
  void *data;
  // How many bytes it has room for.
  size_t capacity;
} DeputeBuffer;

// A buffer that the model writes to, such as a cache.
typedef struct DeputeState {
  // PyTorch's name for it.
  const char *name;
  // It must not be written to.
  struct DeputeTensor value;
} DeputeState;

// One of the compile options that the user gave.
typedef struct DeputeOption {
  // What precedes the `=`.
  const char *name;
  // What follows it.
  const char *value;
} DeputeOption;

// All of them.
typedef struct DeputeOptions {
  // Sorted by name.
  const struct DeputeOption *items;
  // How many there are.
  size_t count;
} DeputeOptions;

// A backend's limits and accuracy. It starts as zeros, which stand for no limit and the accuracy of each dtype.
typedef struct DeputeTraits {
  // Regions with fewer calls stay undelegated.
  size_t min_nodes;
  // Only this many regions are delegated.
  size_t max_regions;
  // Regions are split so that none holds more bytes of weights.
  uint64_t max_weight_bytes;
  // Nodes share a region only if data flows between them or they were claimed together.
  bool connected;
  // What `verify` and the kit allow a float, as a share of its size plus its tensor's scale.
  double relative_tolerance;
  // What they allow a quantized integer.
  uint32_t step_tolerance;
  // For options that give up accuracy, the least signal-to-noise ratio of each layer, in dB.
  double least_snr_db;
} DeputeTraits;

// Bytes of depute's, which must not be written to.
typedef struct DeputeBytes {
  // Null for a weight that was saved without its values.
  const void *data;
  // How many there are.
  size_t size;
  // For `retain`.
  const void *owner;
} DeputeBytes;

// What `compile` emitted, or a graph in the encoding of artifacts.
typedef struct DeputeCompiled {
  // The version of the blob's encoding.
  uint32_t version;
  // It is not aligned.
  const uint8_t *blob;
  // Its length.
  size_t blob_size;
  // In the order in which they were emitted, each aligned for any dtype.
  const struct DeputeBytes *constants;
  // How many there are.
  size_t constant_count;
} DeputeCompiled;

// What a delegate is being prepared for.
typedef struct DeputePlan {
  // They have no data yet.
  const struct DeputeTensor *inputs;
  // How many there are.
  size_t input_count;
  // Likewise.
  const struct DeputeTensor *outputs;
  // How many there are.
  size_t output_count;
  // The values of the delegate's symbols, in the order of its encoding.
  const int64_t *sizes;
  // How many there are.
  size_t size_count;
  // How many threads it may use, the calling one included.
  size_t threads;
} DeputePlan;

// One run of a delegate. depute owns the tensors, and has checked their dtypes, shapes and alignment.
typedef struct DeputeCall {
  // They must not be written to. One that the delegate overwrites has no bytes: its value is in the output.
  const struct DeputeTensor *inputs;
  // How many there are.
  size_t input_count;
  // To be filled.
  const struct DeputeTensor *outputs;
  // How many there are.
  size_t output_count;
  // As much as `prepare` asked for, on a 64-byte boundary. It holds leftovers.
  void *scratch;
  // Its length.
  size_t scratch_bytes;
  // Whether `record` is of any use.
  bool is_profiled;
  // For `is_interrupted` and `record`.
  struct DeputeContext *context;
} DeputeCall;

// A backend in a shared library. Only `load` and `run` must be there, and `partition` and `compile` to lower.
//
// A hook gives null, or a message that lasts until the next hook on its thread. No hook may unwind. Any may be called
// on several threads at once, though never for the same prepared delegate.
typedef struct DeputePlugin {
  // `DEPUTE_PLUGIN_VERSION`.
  uint32_t version;
  // `sizeof(DeputePlugin)`.
  size_t size;
  // What follows `--to`: lower-case letters, digits, `-` and `_`.
  const char *name;
  // Says what it would run on here, or fails with why it cannot.
  const char *(*probe)(const char **device);
  // Fills in its limits and accuracy.
  const char *(*describe)(const struct DeputeOptions *options, struct DeputeTraits *traits);
  // Emits a graph that computes the same, as `encode` would give it, or nothing.
  const char *(*run_passes)(const struct DeputeGraph *graph,
                            const struct DeputeOptions *options,
                            struct DeputeOutput *output);
  // Claims the calls that it can compile, and declines the others. The user's selectors narrow that further.
  const char *(*partition)(const struct DeputeGraph *graph, const struct DeputeOptions *options, struct DeputeTags *tags);
  // A last look at each region. Setting `objection` leaves it undelegated.
  const char *(*review)(const struct DeputeGraph *region, const struct DeputeOptions *options, const char **objection);
  // Compiles a region. Its inputs and outputs keep their order.
  const char *(*compile)(const struct DeputeGraph *region,
                         const struct DeputeOptions *options,
                         struct DeputeOutput *output);
  // Loads a delegate for all sessions. `compiled` lasts until `unload`. It comes from a file, so check it.
  // `call` holds the delegate's inputs, one call of it, and its outputs.
  const char *(*load)(const struct DeputeCompiled *compiled, const struct DeputeGraph *call, void **loaded);
  // Frees what `load` made.
  void (*unload)(void *loaded);
  // Plans for one session and one set of sizes. `prepared` starts as `loaded`, and `scratch_bytes` as zero.
  const char *(*prepare)(void *loaded, const struct DeputePlan *plan, void **prepared, size_t *scratch_bytes);
  // Frees what `prepare` made.
  void (*discard)(void *prepared);
  // Fills the outputs.
  const char *(*run)(void *prepared, const struct DeputeCall *call);
  // Puts back what the latest run changed in the inputs that it overwrites. The call has only outputs.
  const char *(*undo)(void *prepared, const struct DeputeCall *call);
} DeputePlugin;

// A node of a graph. A string that does not apply is empty.
typedef struct DeputeNode {
  // Unique within its graph.
  const char *name;
  // What it does.
  enum DeputeNodeKind kind;
  // Such as `aten.linear.default`.
  const char *op;
  // The class or function in the model that it is part of, such as `torch.nn.Linear`.
  const char *source_fn;
  // Which of the model's calls of that `source_fn` this is.
  uint32_t source_fn_instance;
  // The path of its innermost module, such as `layers.0.mlp`.
  const char *module;
  // The nodes whose values it reads, in order and with repeats.
  const uint32_t *operands;
  // How many there are.
  size_t operand_count;
  // The types of its results. If it gives a tuple, they are read through getitems.
  const struct DeputeTensorType *results;
  // How many there are.
  size_t result_count;
  // For a getitem, which result it takes.
  size_t item;
} DeputeNode;

// An argument of a call.
typedef struct DeputeArgument {
  enum DeputeArgumentKind kind;
  int64_t integer;
  // It is also set for a bool and an int.
  double number;
  const char *text;
  uint32_t node;
  const struct DeputeArgument *items;
  size_t item_count;
} DeputeArgument;

// How integers stand for floats: `x = (q - zero_point) * scale`.
typedef struct DeputeScheme {
  // The `DeputeDtype` that holds the integers. Four bits take a whole byte, and show only in the range.
  uint32_t dtype;
  // The least integer that occurs.
  int64_t min;
  // The greatest.
  int64_t max;
  // Which elements share a scale and a zero point.
  enum DeputeGranularity granularity;
  // For channels.
  size_t axis;
  // For groups.
  size_t group_size;
  // As f64. Null if they are computed in each call.
  const struct DeputeTensor *scales;
  // As f64. Null if they are computed in each call, or are zeros.
  const struct DeputeTensor *zero_points;
  // The node that computes the scales, if they are not known.
  uint32_t scales_node;
  // The node that computes the zero points, unless they are known or are zeros.
  uint32_t zero_points_node;
} DeputeScheme;

// A tensor that a quantized op reads.
typedef struct DeputeOperand {
  // The integers if there is a scheme, and otherwise the tensor as the op takes it.
  uint32_t node;
  // Null if it is not quantized.
  const struct DeputeScheme *scheme;
} DeputeOperand;

// An op that can be computed from integers: `quantize(activation(op(operands) + bias + residual))`.
typedef struct DeputeQuantizedOp {
  // The float op. Its arguments hold the strides, dims and so on.
  uint32_t op;
  // Its tensors in order, without the bias.
  const struct DeputeOperand *operands;
  // How many there are.
  size_t operand_count;
  // Or null.
  const struct DeputeOperand *bias;
  // Or null.
  const struct DeputeOperand *residual;
  // The activation's node, if there is one.
  uint32_t activation;
  // Null if the result stays a float.
  const struct DeputeScheme *output;
  // The node that gives the result.
  uint32_t result;
  // The calls that it stands for. Claim them all.
  const uint32_t *nodes;
  // How many there are.
  size_t node_count;
} DeputeQuantizedOp;

// depute's functions, for a plugin to call from its hooks. A plugin links nothing of depute's.
//
// A function that gives a pointer gives null if there is no such thing. If it has failed, the hook fails too.
typedef struct DeputeHost {
  // `DEPUTE_PLUGIN_VERSION`.
  uint32_t version;
  // The size of this struct in the host's release.
  size_t size;
  // The node with this number.
  const struct DeputeNode *(*node)(const struct DeputeGraph *graph, uint32_t node);
  // The node that is the output at this position, or `DEPUTE_NO_NODE`.
  uint32_t (*output)(const struct DeputeGraph *graph, size_t position);
  // A call's argument, by its name in PyTorch's schema. Defaults are filled in.
  const struct DeputeArgument *(*argument)(const struct DeputeGraph *graph, uint32_t node, const char *name);
  // A constant's values. `partition` should not need them.
  const struct DeputeTensor *(*weight)(const struct DeputeGraph *graph, uint32_t node);
  // The graph's quantized ops, in order.
  const struct DeputeQuantizedOp *(*quantized_op)(const struct DeputeGraph *graph, size_t position);
  // The whole graph in this format version of artifacts. It is how a Rust plugin reads one.
  const struct DeputeCompiled *(*encode)(const struct DeputeGraph *graph, uint32_t format);
  // Keeps the bytes of this owner alive beyond the hook. It gives what `release` takes.
  void *(*retain)(const void *owner);
  // Ends what `retain` began, on any thread.
  void (*release)(void *retained);
  // Asks for these nodes in one region, or else for none. If `alone`, that is not fused with its neighbours.
  void (*claim)(struct DeputeTags *tags, const uint32_t *nodes, size_t count, bool alone);
  // Says why a node is not claimed.
  void (*decline)(struct DeputeTags *tags, uint32_t node, const char *why);
  // Copies the backend's own encoding of the region. Number its versions from zero.
  void (*emit_blob)(struct DeputeOutput *output, uint32_t version, const void *data, size_t size);
  // Adds large data, which an artifact stores once and maps. It is copied, unless it lies in one of the weights.
  void (*emit_constant)(struct DeputeOutput *output, const void *data, size_t size);
  // Says that an output is made by updating an input. The plugin must then have `undo`.
  void (*emit_overwrite)(struct DeputeOutput *output, size_t input, size_t result);
  // Whether the caller wants the call to stop. `run` should then fail.
  bool (*is_interrupted)(struct DeputeContext *context);
  // Records the time of the region's call at this position among its calls, counted from the start of `run`.
  void (*record)(struct DeputeContext *context, size_t call, uint64_t start_ns, uint64_t duration_ns);
} DeputeHost;

// The type of `depute_plugin_entry`, the one function that a plugin exports. Both tables last for good.
typedef const struct DeputePlugin *(*DeputePluginEntry)(const struct DeputeHost *host);

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The library's version, such as `0.1.0`.
const char *depute_version(void);

// Maps an artifact. A null `runtime` stands for the CPU alone. If the file changes, later calls fail.
enum DeputeStatus depute_module_load_file(const struct DeputeRuntime *runtime,
                                          const char *path,
                                          struct DeputeModule **module);

// Loads a copy of an artifact's bytes.
enum DeputeStatus depute_module_load_memory(const struct DeputeRuntime *runtime,
                                            const void *data,
                                            size_t size,
                                            struct DeputeModule **module);

// Loads an artifact where it lies, at a multiple of `DEPUTE_ALIGNMENT`. The bytes must stay as they are until the
// module and all its sessions have been freed.
enum DeputeStatus depute_module_borrow_memory(const struct DeputeRuntime *runtime,
                                              const void *data,
                                              size_t size,
                                              struct DeputeModule **module);

// Gives the number of methods, which is at least one.
enum DeputeStatus depute_module_method_count(const struct DeputeModule *module, size_t *count);

// Describes a method. The description lasts as long as the module.
enum DeputeStatus depute_module_method(const struct DeputeModule *module,
                                       size_t position,
                                       const struct DeputeMethod **method);

// Frees a module. Its sessions go on working.
void depute_module_free(struct DeputeModule *module);

// Makes a runtime with the CPU backend. Only a program that loads plugins needs one.
enum DeputeStatus depute_runtime_new(struct DeputeRuntime **runtime);

// Adds the backend in a shared library, and so runs its code. The library is never unloaded.
enum DeputeStatus depute_runtime_load_plugin(struct DeputeRuntime *runtime, const char *path);

// Frees a runtime. Its modules go on working.
void depute_runtime_free(struct DeputeRuntime *runtime);

// Makes a session with the state that was exported. `threads` counts the calling one; zero is one for each core.
enum DeputeStatus depute_session_new(const struct DeputeModule *module, size_t threads, struct DeputeSession **session);

// Changes the number of threads, and keeps the state. The next call plans anew.
enum DeputeStatus depute_session_set_threads(struct DeputeSession *session, size_t threads);

// Calls a method; a null one is `forward`, or else the first. With sizes that it has met, it allocates nothing.
//
// The inputs are read where they lie, and one that the model writes to gets its new value there. `outputs` has a
// buffer for each output, or none at all. No buffer may overlap another, an input or the session's own memory. A call
// that fails leaves the state as it was, unless it gives `DEPUTE_STATUS_BUFFER_TOO_SMALL`.
enum DeputeStatus depute_session_run(struct DeputeSession *session,
                                     const char *method,
                                     const struct DeputeTensor *inputs,
                                     size_t input_count,
                                     const struct DeputeBuffer *outputs,
                                     size_t output_count);

// Gives an output of the latest call, with its shape and without a copy. It must not be written to. It lasts until
// any other function is called on the session, and only as long as that call's inputs.
enum DeputeStatus depute_session_output(struct DeputeSession *session, size_t position, struct DeputeTensor *output);

// Lists the state as it is now, without a copy. The list lasts until any function is called on the session.
enum DeputeStatus depute_session_state(struct DeputeSession *session, const struct DeputeState **state, size_t *count);

// Copies a value of the caller's own into the piece of state with this name.
enum DeputeStatus depute_session_set_state(struct DeputeSession *session,
                                           const char *name,
                                           const struct DeputeTensor *value);

// Puts the state back to what was exported.
enum DeputeStatus depute_session_reset(struct DeputeSession *session);

// Starts the stream that random ops draw from anew. A new session has the seed 0.
enum DeputeStatus depute_session_set_seed(struct DeputeSession *session, uint64_t seed);

// Frees a session, and ends its threads.
void depute_session_free(struct DeputeSession *session);

// The message of this thread's latest failure, in UTF-8. It is never null, and lasts until the next failure.
const char *depute_last_error(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* DEPUTE_H */

#if !defined(DEPUTE_PLUGIN_EXPORT)
#if defined(_WIN32)
#define DEPUTE_PLUGIN_VISIBLE __declspec(dllexport)
#else
#define DEPUTE_PLUGIN_VISIBLE __attribute__((visibility("default")))
#endif
// Put it before a plugin's `const DeputePlugin *depute_plugin_entry(const DeputeHost *host)`.
#if defined(__cplusplus)
#define DEPUTE_PLUGIN_EXPORT extern "C" DEPUTE_PLUGIN_VISIBLE
#else
#define DEPUTE_PLUGIN_EXPORT DEPUTE_PLUGIN_VISIBLE
#endif
#endif
