// `library ARTIFACT PLUGIN PLUGIN_ARTIFACT` checks each function of the library. `test_c_library.py` has the models.
// It is compiled as C and as C++.

#include <depute.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
    if (!(condition)) fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, depute_last_error()), exit(1)
#define OK(call) CHECK((call) == DEPUTE_STATUS_OK)
#define FAILS(call, status, words) CHECK((call) == DEPUTE_STATUS_##status && strstr(depute_last_error(), words))

static size_t three[] = {3};

static DeputeTensor floats(float *values, const size_t *count) {
    DeputeTensor tensor = {DEPUTE_DTYPE_F32, 1, count, values, *count * sizeof(float)};
    return tensor;
}

static float total_of(DeputeSession *session) {
    const DeputeState *state;
    size_t count;
    OK(depute_session_state(session, &state, &count));
    CHECK(count == 1 && !strcmp(state->name, "total") && state->value.rank == 0 && state->value.bytes == 4);
    return *(float *)state->value.data;
}

static void describes_its_methods(const DeputeModule *module) {
    const DeputeMethod *method;
    size_t count;
    OK(depute_module_method_count(module, &count));
    CHECK(count == 2);
    OK(depute_module_method(module, 0, &method));
    CHECK(!strcmp(method->name, "forward") && method->input_count == 1 && method->output_count == 1);
    CHECK(!strcmp(method->inputs->name, "x") && method->inputs->dtype == DEPUTE_DTYPE_F32 && !method->is_written[0]);
    CHECK(method->outputs->rank == 1 && method->outputs->shape[0] == DEPUTE_DYNAMIC);
    OK(depute_module_method(module, 1, &method));
    CHECK(!strcmp(method->name, "double") && method->inputs->shape[0] == 3 && method->is_written[0]);
    FAILS(depute_module_method(module, 2, &method), ARGUMENT, "no method 2");
    FAILS(depute_module_method(module, 0, NULL), ARGUMENT, "`method` is null");
    FAILS(depute_module_method_count(NULL, &count), ARGUMENT, "`module` is null");
}

// `forward` adds the sum of x to the total, and gives x plus the total.
static void runs_and_keeps_state(DeputeSession *session) {
    float x[] = {1, 2, 3}, y[3];
    DeputeTensor input = floats(x, three), output;
    DeputeBuffer buffer = {y, sizeof y};
    OK(depute_session_run(session, NULL, &input, 1, &buffer, 1));
    CHECK(y[0] == 7 && y[2] == 9 && total_of(session) == 6);
    OK(depute_session_set_threads(session, 2));
    buffer.capacity = 11;
    FAILS(depute_session_run(session, "forward", &input, 1, &buffer, 1), BUFFER_TOO_SMALL, "has 12 bytes");
    OK(depute_session_output(session, 0, &output));
    CHECK(y[0] == 7 && output.shape[0] == 3 && ((float *)output.data)[0] == 13);
    FAILS(depute_session_output(session, 1, &output), ARGUMENT, "no output 1");

    float ten = 10;
    DeputeTensor total = {DEPUTE_DTYPE_F32, 0, NULL, &ten, sizeof ten};
    OK(depute_session_set_state(session, "total", &total));
    CHECK(total_of(session) == 10);
    FAILS(depute_session_set_state(session, "other", &total), INPUT, "other");
    FAILS(depute_session_set_state(session, "total", &input), INPUT, "total");
    OK(depute_session_set_seed(session, 1));
    OK(depute_session_reset(session));
    CHECK(total_of(session) == 0);

    OK(depute_session_run(session, "double", &input, 1, NULL, 0));
    CHECK(x[0] == 2 && x[2] == 6);
}

static void refuses_wrong_tensors(DeputeSession *session) {
    float x[] = {1, 2, 3, 4};
    const size_t huge[] = {(size_t)1 << 62};
    const DeputeTensor right = floats(x, three);
    DeputeTensor wrong[] = {right, right, right, right, right, right, right, right, right};
    wrong[0].bytes = 8;
    wrong[1].bytes = (size_t)-1;
    wrong[2].data = NULL;
    wrong[3].data = (char *)x + 1;
    wrong[4].dtype = 99;
    wrong[5].dtype = DEPUTE_DTYPE_I32;
    wrong[6].shape = NULL;
    wrong[7].rank = 1000;
    wrong[8].shape = huge;
    for (size_t at = 0; at < sizeof wrong / sizeof *wrong; at++) {
        FAILS(depute_session_run(session, NULL, &wrong[at], 1, NULL, 0), INPUT, "");
    }
    DeputeBuffer buffers[2] = {{NULL, 0}, {NULL, 0}};
    FAILS(depute_session_run(session, NULL, NULL, 0, NULL, 0), INPUT, "");
    FAILS(depute_session_run(session, NULL, NULL, 1, NULL, 0), ARGUMENT, "`inputs` is null");
    FAILS(depute_session_run(session, NULL, &right, 1, buffers, 2), ARGUMENT, "has 1 outputs");
    FAILS(depute_session_run(session, "other", &right, 1, NULL, 0), INPUT, "forward, double");
    FAILS(depute_session_run(NULL, NULL, &right, 1, NULL, 0), ARGUMENT, "`session` is null");
    FAILS(depute_session_set_threads(session, 100000), ARGUMENT, "too many");
    CHECK(total_of(session) == 0);
}

static void check_module(DeputeModule *module) {
    DeputeSession *session;
    describes_its_methods(module);
    OK(depute_session_new(module, 1, &session));
    depute_module_free(module);
    refuses_wrong_tensors(session);
    runs_and_keeps_state(session);
    depute_session_free(session);
}

static void loads_in_every_way(const char *path) {
    DeputeModule *module;
    OK(depute_module_load_file(NULL, path, &module));
    check_module(module);

    char *bytes = (char *)aligned_alloc(DEPUTE_ALIGNMENT, 1 << 16);
    FILE *file = fopen(path, "rb");
    size_t size = fread(bytes, 1, 1 << 16, file);
    fclose(file);
    OK(depute_module_borrow_memory(NULL, bytes, size, &module));
    check_module(module);
    FAILS(depute_module_borrow_memory(NULL, bytes + 1, size, &module), ARGUMENT, "not aligned");
    FAILS(depute_module_load_memory(NULL, bytes, size - 1, &module), DAMAGED, "truncated");
    FAILS(depute_module_load_memory(NULL, "PK", 2, &module), DAMAGED, "depute lower");
    FAILS(depute_module_load_memory(NULL, NULL, 2, &module), ARGUMENT, "`data` is null");
    FAILS(depute_module_load_file(NULL, "missing.dpt", &module), IO, "missing.dpt");
    CHECK(module == NULL);
    OK(depute_module_load_memory(NULL, bytes, size, &module));
    free(bytes);
    check_module(module);
}

// The artifact rectifies the square of x plus x.
static void loads_a_plugin_only_when_told(const char *plugin, const char *path) {
    DeputeRuntime *runtime;
    DeputeModule *module;
    DeputeSession *session;
    OK(depute_runtime_new(&runtime));
    FAILS(depute_module_load_file(runtime, path, &module), UNSUPPORTED, "needs the backend `plain`");
    FAILS(depute_runtime_load_plugin(runtime, path), BACKEND, path);
    OK(depute_runtime_load_plugin(runtime, plugin));
    OK(depute_module_load_file(runtime, path, &module));
    depute_runtime_free(runtime);
    OK(depute_session_new(module, 0, &session));
    float x[] = {-0.5f, 2, 3}, y[3];
    DeputeTensor input = floats(x, three);
    DeputeBuffer buffer = {y, sizeof y};
    OK(depute_session_run(session, NULL, &input, 1, &buffer, 1));
    CHECK(y[0] == 0 && y[1] == 6 && y[2] == 12);
    depute_session_free(session);
    depute_module_free(module);
}

int main(int count, char **arguments) {
    CHECK(count == 4 && !strcmp(depute_last_error(), "") && strchr(depute_version(), '.'));
    loads_in_every_way(arguments[1]);
    loads_a_plugin_only_when_told(arguments[2], arguments[3]);
    depute_session_free(NULL);
    return 0;
}
