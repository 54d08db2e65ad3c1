// A plugin that claims nothing. As its reason for each quantized op, it gives all that the accessors say of it.

#include <depute.h>
#include <stdio.h>
#include <string.h>

#ifndef VERSION
#define VERSION DEPUTE_PLUGIN_VERSION
#endif
#define SAY(...) snprintf(line + strlen(line), sizeof line - strlen(line), __VA_ARGS__)

static const DeputeHost *host;
static _Thread_local char line[2000];

static void say_scheme(const DeputeGraph *graph, const DeputeScheme *scheme) {
    if (!scheme) {
        SAY("float");
        return;
    }
    SAY("dtype %u %d..%d granularity %d", scheme->dtype, (int)scheme->min, (int)scheme->max, scheme->granularity);
    SAY(" axis %zu group %zu", scheme->axis, scheme->group_size);
    if (scheme->scales) SAY(" %zu scales from %.4g", scheme->scales->bytes / 8, *(double *)scheme->scales->data);
    if (!scheme->scales) SAY(" scales from %s", host->node(graph, scheme->scales_node)->name);
    if (scheme->zero_points) SAY(" zero point %g", *(double *)scheme->zero_points->data);
}

static void say_operand(const DeputeGraph *graph, const char *role, const DeputeOperand *operand) {
    if (!operand) return;
    const DeputeNode *node = host->node(graph, operand->node);
    SAY("\n  %s %s [", role, node->name);
    for (size_t dim = 0; dim < node->results->rank; dim++) SAY(dim ? " %d" : "%d", (int)node->results->shape[dim]);
    const DeputeTensor *weight = host->weight(graph, operand->node);
    SAY("] of %zu stored bytes: ", weight ? weight->bytes : 0);
    say_scheme(graph, operand->scheme);
}

static const char *partition(const DeputeGraph *graph, const DeputeOptions *options, DeputeTags *tags) {
    (void)options;
    const DeputeQuantizedOp *op;
    for (size_t position = 0; (op = host->quantized_op(graph, position)); position++) {
        const DeputeNode *node = host->node(graph, op->op);
        line[0] = 0;
        SAY("%s, %s %u in `%s`", node->op, node->source_fn, node->source_fn_instance, node->module);
        SAY(", %zu nodes", op->node_count);
        const DeputeArgument *stride = host->argument(graph, op->op, "stride");
        if (stride) SAY(", stride %d of %zu", (int)stride->items[0].integer, stride->item_count);
        if (op->activation != DEPUTE_NO_NODE) SAY(", then %s", host->node(graph, op->activation)->op);
        for (size_t at = 0; at < op->operand_count; at++) say_operand(graph, "operand", &op->operands[at]);
        say_operand(graph, "bias", op->bias);
        say_operand(graph, "residual", op->residual);
        SAY("\n  result %s: ", host->node(graph, op->result)->name);
        say_scheme(graph, op->output);
        host->decline(tags, op->op, line);
    }
    return NULL;
}

static const char *load(const DeputeCompiled *compiled, const DeputeGraph *call, void **loaded) {
    (void)compiled, (void)call, (void)loaded;
    return "it compiles nothing";
}

static const char *run(void *prepared, const DeputeCall *call) {
    (void)prepared, (void)call;
    return "it compiles nothing";
}

DEPUTE_PLUGIN_EXPORT const DeputePlugin *depute_plugin_entry(const DeputeHost *given) {
    static const DeputePlugin plugin = {
        .version = VERSION,
        .size = sizeof(DeputePlugin),
        .name = "reader",
        .partition = partition,
        .load = load,
        .run = run,
    };
    host = given;
    return &plugin;
}
