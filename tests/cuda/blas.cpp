// cuBLASLt's column-major product, as its documentation defines it.

#include <cublasLt.h>

#include <cstring>
#include <map>

#include "standin.h"

namespace {

// Every opaque object is its attributes, each of which must be set with the size that the header gives.
using Attributes = std::map<int, int64_t>;
constexpr int COMPUTE = -1, SCALE = -2;

template <class Handle> Attributes& attributes(Handle handle) { return *reinterpret_cast<Attributes*>(handle); }

template <class Handle> cublasStatus_t create(Handle* handle, Attributes initial) {
    return *handle = reinterpret_cast<Handle>(new Attributes(initial)), CUBLAS_STATUS_SUCCESS;
}

template <class Handle> cublasStatus_t destroy(Handle handle) { return delete &attributes(handle), CUBLAS_STATUS_SUCCESS; }

template <class Handle> cublasStatus_t set(Handle handle, int attribute, const void* value, size_t size, std::map<int, size_t> sizes) {
    if (sizes[attribute] != size) return CUBLAS_STATUS_INVALID_VALUE;
    attributes(handle)[attribute] = size == 4 ? *static_cast<const int32_t*>(value) : *static_cast<const int64_t*>(value);
    return CUBLAS_STATUS_SUCCESS;
}

struct Matrix {
    CUdeviceptr address;
    int64_t type, rows, columns, down, across, batches, batch_step;

    Matrix(const void* pointer, cublasLtMatrixLayout_t layout, int64_t operation = CUBLAS_OP_N) : address(CUdeviceptr(pointer)) {
        Attributes& own = attributes(layout);
        type = own[CUBLASLT_MATRIX_LAYOUT_TYPE], rows = own[CUBLASLT_MATRIX_LAYOUT_ROWS], columns = own[CUBLASLT_MATRIX_LAYOUT_COLS];
        down = 1, across = own[CUBLASLT_MATRIX_LAYOUT_LD];
        batches = own[CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT], batch_step = own[CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET];
        if (operation == CUBLAS_OP_T) std::swap(rows, columns), std::swap(down, across);
    }

    size_t width() const { return width_of(type); }

    char* first() const {
        return device_bytes(address, width() * (1 + (batches - 1) * batch_step + (rows - 1) * down + (columns - 1) * across));
    }

    // Densely, with the rows innermost.
    std::vector<double> read() const {
        std::vector<double> values;
        const char* start = first();
        for (int64_t at = 0; at < batches * columns * rows; ++at) values.push_back(read_number(type, start + position(at)));
        return values;
    }

    void write(const std::vector<double>& values) const {
        char* start = first();
        for (size_t at = 0; at < values.size(); ++at) write_number(type, start + position(at), values[at]);
    }

    size_t position(int64_t at) const {
        return width() * (at / rows / columns * batch_step + at % rows * down + at / rows % columns * across);
    }
};

}  // namespace

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
    BEGIN(cublasStatus_t);
    return has_context() ? create(handle, {}) : CUBLAS_STATUS_NOT_INITIALIZED;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return destroy(handle); }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { return destroy(layout); }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t product) { return destroy(product); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) { return destroy(preference); }
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) { return create(preference, {}); }

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t rows, uint64_t columns, int64_t leading) {
    bool is_known = type == CUDA_R_16F || type == CUDA_R_16BF || type == CUDA_R_32F || type == CUDA_R_64F;
    if (!is_known || rows == 0 || columns == 0 || leading < int64_t(rows)) return CUBLAS_STATUS_INVALID_VALUE;
    return create(layout, {{CUBLASLT_MATRIX_LAYOUT_TYPE, type}, {CUBLASLT_MATRIX_LAYOUT_ROWS, rows}, {CUBLASLT_MATRIX_LAYOUT_COLS, columns},
                           {CUBLASLT_MATRIX_LAYOUT_LD, leading}, {CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 1}});
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* product, cublasComputeType_t compute, cudaDataType_t scale) {
    bool is_single = (compute == CUBLAS_COMPUTE_32F || compute == CUBLAS_COMPUTE_32F_FAST_TF32) && scale == CUDA_R_32F;
    if (!is_single && !(compute == CUBLAS_COMPUTE_64F && scale == CUDA_R_64F)) return CUBLAS_STATUS_INVALID_VALUE;
    return create(product, {{COMPUTE, compute}, {SCALE, scale}});
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t attribute, const void* value, size_t size) {
    return set(layout, attribute, value, size, {{CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 4}, {CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, 8}});
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t product, cublasLtMatmulDescAttributes_t attribute, const void* value, size_t size) {
    return set(product, attribute, value, size, {{CUBLASLT_MATMUL_DESC_TRANSA, 4}, {CUBLASLT_MATMUL_DESC_TRANSB, 4},
                                                 {CUBLASLT_MATMUL_DESC_EPILOGUE, 4}, {CUBLASLT_MATMUL_DESC_BIAS_POINTER, 8}});
}

static const int ALIGNMENTS[] = {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                                 CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES};

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t size) {
    std::map<int, size_t> sizes = {{CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 8}, {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, 4}};
    for (int alignment : ALIGNMENTS) sizes[alignment] = 4;
    return set(preference, attribute, value, size, sizes);
}

// The algorithm is the most demanding one that the preference allows.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t* results, int* found) {
    BEGIN(cublasStatus_t);
    static_assert(sizeof *results == 96, "the backend's declaration has this size");
    Attributes& allowed = attributes(preference);
    if (wanted < 1 || allowed[CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK] != CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) return CUBLAS_STATUS_INVALID_VALUE;
    *results = {};
    for (int at = 0; at < 4; ++at) results->algo.data[at] = allowed.count(ALIGNMENTS[at]) ? allowed[ALIGNMENTS[at]] : 256;
    results->algo.data[4] = results->workspaceSize = allowed[CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES];
    return *found = 1, CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t product, const void* alpha, const void* A, cublasLtMatrixLayout_t of_a,
                              const void* B, cublasLtMatrixLayout_t of_b, const void* beta, const void* C, cublasLtMatrixLayout_t of_c, void* D,
                              cublasLtMatrixLayout_t of_d, const cublasLtMatmulAlgo_t* algorithm, void* workspace, size_t room, cudaStream_t stream) {
    BEGIN(cublasStatus_t);
    Attributes own = attributes(product);
    Matrix a(A, of_a, own[CUBLASLT_MATMUL_DESC_TRANSA]), b(B, of_b, own[CUBLASLT_MATMUL_DESC_TRANSB]), c(C, of_c), d(D, of_d), bias = d;
    bool fits = a.rows == d.rows && b.columns == d.columns && a.columns == b.rows && c.rows == d.rows && c.columns == d.columns;
    int position = 0;
    for (const Matrix& matrix : {a, b, c, d}) {
        fits &= matrix.type == d.type && matrix.batches == d.batches && matrix.address % algorithm->data[position++] == 0;
    }
    if (!fits || !has_context() || room < algorithm->data[4] || CUdeviceptr(workspace) % 256 != 0) return CUBLAS_STATUS_INVALID_VALUE;
    auto factor = [&](const void* from) { return own[SCALE] == CUDA_R_64F ? *static_cast<const double*>(from) : *static_cast<const float*>(from); };
    double of_product = factor(alpha), of_addend = factor(beta);
    bool has_bias = own[CUBLASLT_MATMUL_DESC_EPILOGUE] == CUBLASLT_EPILOGUE_BIAS, rounds = own[COMPUTE] == CUBLAS_COMPUTE_32F_FAST_TF32;
    if (has_bias && own[CUBLASLT_MATMUL_DESC_BIAS_POINTER] % 16 != 0) return CUBLAS_STATUS_EXECUTION_FAILED;
    standin_set("workspace", room);
    bias.address = own[CUBLASLT_MATMUL_DESC_BIAS_POINTER], bias.columns = bias.batches = 1;
    CUresult status = enqueue(stream, [=] {
        std::memset(device_bytes(CUdeviceptr(workspace), room), 0xff, std::min<size_t>(room, 1 << 16));
        std::vector<double> left = a.read(), right = b.read(), sums(d.batches * d.columns * d.rows);
        std::vector<double> added = of_addend != 0 ? c.read() : sums, biases = has_bias ? bias.read() : std::vector<double>(d.rows);
        for (auto* side : {&left, &right}) {
            for (double& value : *side) value = rounds ? to_tf32(value) : value;
        }
        for (size_t term = 0; term < right.size(); ++term) {
            size_t column = term / b.rows, from = (column / b.columns * a.columns + term % b.rows) * a.rows;
            for (int64_t row = 0; row < d.rows; ++row) sums[column * d.rows + row] += left[from + row] * right[term];
        }
        for (size_t at = 0; at < sums.size(); ++at) sums[at] = of_product * sums[at] + of_addend * added[at] + biases[at % d.rows];
        d.write(sums);
    });
    return status == CUDA_SUCCESS ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}
