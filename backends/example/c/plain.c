// A backend in plain C: linear layers, additions, products and ReLUs on f32 tensors of fixed shapes.
//
//     cc -shared -fPIC -O2 -I toolchain/c/include backends/example/c/plain.c -o libplain.so
//     depute --plugin libplain.so explain model.pt2 --to plain

#include <depute.h>
#include <stdlib.h>
#include <string.h>

static const DeputeHost *host;

// The blob is a list of steps: one for each node of the region, and then one for each output.
enum { ADD, MULTIPLY, RELU, LINEAR, INPUT, CONSTANT, OUTPUT };
static const char *const OPS[] = {"aten.add.Tensor", "aten.mul.Tensor", "aten.relu.default", "aten.linear.default"};

typedef struct {
    uint32_t kind;
    // Earlier steps, or DEPUTE_NO_NODE. An input and a constant have their position first.
    uint32_t operands[3];
    uint64_t count;
    // For a linear, the length of a row of its weight.
    uint64_t depth;
} Step;

// Partitioning.

static uint32_t kind_of(const DeputeNode *node) {
    uint32_t kind = ADD;
    while (kind <= LINEAR && strcmp(node->op, OPS[kind]) != 0) kind++;
    return kind;
}

// Zero also stands for a count that is not fixed.
static uint64_t count_of(const DeputeTensorType *type) {
    uint64_t count = 1;
    for (size_t dim = 0; dim < type->rank; dim++) count *= type->shape[dim] > 0 ? (uint64_t)type->shape[dim] : 0;
    return count;
}

static const DeputeTensorType *operand(const DeputeGraph *graph, const DeputeNode *node, size_t position) {
    return host->node(graph, node->operands[position])->results;
}

static const char *why_not(const DeputeGraph *graph, uint32_t id) {
    const DeputeNode *node = host->node(graph, id);
    uint32_t kind = kind_of(node);
    if (kind > LINEAR) return "there is no such instruction";
    for (size_t at = 0; at < node->operand_count; at++) {
        const DeputeTensorType *type = operand(graph, node, at);
        if (type->dtype != DEPUTE_DTYPE_F32) return "only f32 is supported";
        if (count_of(type) == 0) return "only fixed shapes with some elements are supported";
        if (kind != LINEAR && count_of(type) != count_of(node->results)) return "operands are not broadcast";
    }
    if (kind == LINEAR) {
        const DeputeTensorType *weight = operand(graph, node, 1);
        if (weight->rank != 2) return "the weight must be a matrix";
        if (node->operand_count < 3) return NULL;
        const DeputeTensorType *bias = operand(graph, node, 2);
        return bias->rank == 1 && bias->shape[0] == weight->shape[0] ? NULL : "the bias must be one row";
    }
    if (kind != RELU && node->operand_count != 2) return "both operands must be tensors";
    const DeputeArgument *alpha = host->argument(graph, id, "alpha");
    return alpha && alpha->number != 1 ? "alpha must be 1" : NULL;
}

static const char *partition(const DeputeGraph *graph, const DeputeOptions *options, DeputeTags *tags) {
    if (options->count > 0) return "it has no options";
    const DeputeNode *node;
    for (uint32_t id = 0; (node = host->node(graph, id)); id++) {
        if (node->kind != DEPUTE_NODE_KIND_CALL) continue;
        const char *why = why_not(graph, id);
        if (why) {
            host->decline(tags, id, why);
        } else {
            host->claim(tags, &id, 1, false);
        }
    }
    return NULL;
}

// Compiling.

static Step call_step(const DeputeGraph *region, const DeputeNode *node) {
    Step step = {kind_of(node), {DEPUTE_NO_NODE, DEPUTE_NO_NODE, DEPUTE_NO_NODE}, count_of(node->results), 0};
    memcpy(step.operands, node->operands, node->operand_count * sizeof(uint32_t));
    if (step.kind == LINEAR) step.depth = (uint64_t)operand(region, node, 1)->shape[1];
    return step;
}

static const char *compile(const DeputeGraph *region, const DeputeOptions *options, DeputeOutput *output) {
    (void)options;
    uint32_t nodes = 0, outputs = 0, inputs = 0, constants = 0;
    while (host->node(region, nodes)) nodes++;
    while (host->output(region, outputs) != DEPUTE_NO_NODE) outputs++;
    Step *steps = calloc(nodes + outputs, sizeof(Step));
    if (!steps) return "out of memory";

    for (uint32_t id = 0; id < nodes; id++) {
        const DeputeNode *node = host->node(region, id);
        const DeputeTensor *weight = host->weight(region, id);
        if (weight) {
            host->emit_constant(output, weight->data, weight->bytes);
            steps[id] = (Step){CONSTANT, {constants++}, count_of(node->results), 0};
        } else if (node->kind == DEPUTE_NODE_KIND_CALL) {
            steps[id] = call_step(region, node);
        } else {
            steps[id] = (Step){INPUT, {inputs++}, count_of(node->results), 0};
        }
    }
    for (uint32_t position = 0; position < outputs; position++) {
        uint32_t id = host->output(region, position);
        steps[nodes + position] = (Step){OUTPUT, {id}, steps[id].count, 0};
    }
    host->emit_blob(output, 0, steps, (nodes + outputs) * sizeof(Step));
    free(steps);
    return NULL;
}

// Running.

typedef struct {
    const DeputeCompiled *compiled;
    size_t count;
    Step steps[];
} Loaded;

static const char *load(const DeputeCompiled *compiled, const DeputeGraph *call, void **handle) {
    (void)call;
    if (compiled->version > 0) return "its blob is from a later release of this plugin";
    Loaded *loaded = malloc(sizeof(Loaded) + compiled->blob_size);
    if (!loaded) return "out of memory";
    loaded->compiled = compiled;
    loaded->count = compiled->blob_size / sizeof(Step);
    memcpy(loaded->steps, compiled->blob, compiled->blob_size);
    *handle = loaded;
    return NULL;
}

// The count of an earlier step, or zero.
static uint64_t operand_count(const Loaded *loaded, size_t at, size_t position) {
    uint32_t earlier = loaded->steps[at].operands[position];
    return earlier < at && loaded->steps[earlier].kind != OUTPUT ? loaded->steps[earlier].count : 0;
}

// Whether a step stays within its tensors. A blob comes from a file, and may be damaged.
static bool fits(const Loaded *loaded, size_t at, const DeputePlan *plan, size_t output) {
    const Step *step = &loaded->steps[at];
    if (step->count == 0 || step->count > UINT32_MAX) return false;
    size_t bytes = step->count * sizeof(float), first = step->operands[0];
    uint64_t left = operand_count(loaded, at, 0), right = operand_count(loaded, at, 1);
    switch (step->kind) {
    case INPUT: return first < plan->input_count && plan->inputs[first].bytes == bytes;
    case CONSTANT: return first < loaded->compiled->constant_count && loaded->compiled->constants[first].size == bytes;
    case OUTPUT: return output < plan->output_count && plan->outputs[output].bytes == bytes && left == step->count;
    case RELU: return left == step->count;
    case ADD:
    case MULTIPLY: return left == step->count && right == step->count;
    case LINEAR:
        if (step->depth == 0 || left / step->depth * (right / step->depth) != step->count) return false;
        return step->operands[2] == DEPUTE_NO_NODE || operand_count(loaded, at, 2) == right / step->depth;
    default: return false;
    }
}

// The scratch has a pointer to each step's values, and then the values that are computed.
static const char *prepare(void *handle, const DeputePlan *plan, void **prepared, size_t *scratch_bytes) {
    (void)prepared;
    const Loaded *loaded = handle;
    size_t outputs = 0;
    *scratch_bytes = loaded->count * sizeof(float *);
    for (size_t at = 0; at < loaded->count; at++) {
        if (!fits(loaded, at, plan, outputs)) return "its blob is damaged";
        if (loaded->steps[at].kind == OUTPUT) outputs++;
        if (loaded->steps[at].kind <= LINEAR) *scratch_bytes += loaded->steps[at].count * sizeof(float);
    }
    return outputs == plan->output_count ? NULL : "its blob is damaged";
}

static float element(const Loaded *loaded, const Step *step, const float **values, size_t at) {
    const float *left = values[step->operands[0]];
    if (step->kind == RELU) return left[at] < 0 ? 0 : left[at];
    const float *right = values[step->operands[1]];
    if (step->kind == ADD) return left[at] + right[at];
    if (step->kind == MULTIPLY) return left[at] * right[at];
    size_t columns = loaded->steps[step->operands[1]].count / step->depth;
    size_t row = at / columns, column = at % columns;
    double sum = step->operands[2] == DEPUTE_NO_NODE ? 0 : values[step->operands[2]][column];
    for (size_t k = 0; k < step->depth; k++) {
        sum += (double)left[row * step->depth + k] * right[column * step->depth + k];
    }
    return (float)sum;
}

static const char *run(void *handle, const DeputeCall *call) {
    const Loaded *loaded = handle;
    const float **values = call->scratch;
    float *unused = (float *)(values + loaded->count);
    const DeputeTensor *output = call->outputs;
    for (size_t at = 0; at < loaded->count; at++) {
        const Step *step = &loaded->steps[at];
        if (host->is_interrupted(call->context)) return "interrupted";
        if (step->kind == INPUT) {
            values[at] = call->inputs[step->operands[0]].data;
        } else if (step->kind == CONSTANT) {
            values[at] = loaded->compiled->constants[step->operands[0]].data;
        } else if (step->kind == OUTPUT) {
            memcpy(output->data, values[step->operands[0]], output->bytes);
            output++;
        } else {
            for (size_t index = 0; index < step->count; index++) unused[index] = element(loaded, step, values, index);
            values[at] = unused;
            unused += step->count;
        }
    }
    return NULL;
}

DEPUTE_PLUGIN_EXPORT const DeputePlugin *depute_plugin_entry(const DeputeHost *given) {
    static const DeputePlugin plugin = {
        .version = DEPUTE_PLUGIN_VERSION,
        .size = sizeof(DeputePlugin),
        .name = "plain",
        .partition = partition,
        .compile = compile,
        .load = load,
        .unload = free,
        .prepare = prepare,
        .run = run,
    };
    host = given;
    return &plugin;
}
