// `run_model ARTIFACT IN OUT [CALLS]` runs a model with one input of a fixed shape, and writes its first output.
// IN and OUT hold the tensors' bytes and nothing else.

#include <depute.h>
#include <stdio.h>
#include <stdlib.h>

#define MOST_BYTES (16 << 20)
#define MOST_DIMS 64

static void fail(const char *message) {
    fprintf(stderr, "error: %s\n", message);
    exit(1);
}

static void check(DeputeStatus status) {
    if (status != DEPUTE_STATUS_OK) fail(depute_last_error());
}

int main(int count, char **arguments) {
    if (count < 4) fail("usage: run_model ARTIFACT IN OUT [CALLS]");
    DeputeModule *module;
    DeputeSession *session;
    const DeputeMethod *method;
    check(depute_module_load_file(NULL, arguments[1], &module));
    check(depute_module_method(module, 0, &method));
    check(depute_session_new(module, 2, &session));
    if (method->input_count != 1) fail("the model must have one input");

    const DeputeTensorType *type = &method->inputs[0];
    size_t shape[MOST_DIMS];
    for (size_t dim = 0; dim < type->rank; dim++) {
        if (type->shape[dim] == DEPUTE_DYNAMIC) fail("the input must have a fixed shape");
        shape[dim] = (size_t)type->shape[dim];
    }
    DeputeTensor input = {.dtype = type->dtype, .rank = type->rank, .shape = shape, .data = malloc(MOST_BYTES)};
    FILE *in = fopen(arguments[2], "rb");
    if (!in || !input.data) fail("the input cannot be read");
    input.bytes = fread(input.data, 1, MOST_BYTES, in);
    fclose(in);

    for (int calls = count > 4 ? atoi(arguments[4]) : 1; calls > 0; calls--) {
        check(depute_session_run(session, method->name, &input, 1, NULL, 0));
    }
    DeputeTensor output;
    check(depute_session_output(session, 0, &output));
    FILE *out = fopen(arguments[3], "wb");
    if (!out || fwrite(output.data, 1, output.bytes, out) != output.bytes || fclose(out)) {
        fail("the output cannot be written");
    }

    free(input.data);
    depute_session_free(session);
    depute_module_free(module);
    return 0;
}
