// cuDNN's graph API, for one convolution or one attention, as its documentation defines them.

#include <cudnn.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>

#include "standin.h"

namespace {

using Numbers = std::vector<int64_t>;
constexpr size_t WORKSPACE = 1000;

// A descriptor that is an attribute is copied, and every other value is widened.
struct Descriptor {
    int kind;
    bool is_final = false;
    std::map<int, Numbers> numbers;
    std::map<int, double> factors;
    std::map<int, Descriptor> parts;

    int64_t number(int attribute) const { return numbers.at(attribute).at(0); }
};

Descriptor& own(cudnnBackendDescriptor_t handle) { return *static_cast<Descriptor*>(handle); }

// The attributes that each kind needs, with their types.
const std::map<int, std::map<int, int>> NEEDED = {
    {CUDNN_BACKEND_TENSOR_DESCRIPTOR,
     {{CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE}, {CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64}, {CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64},
      {CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64}, {CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64}}},
    {CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR,
     {{CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE}, {CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE},
      {CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64}, {CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64},
      {CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64}, {CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64},
      {CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64}}},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
     {{CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, CUDNN_TYPE_BACKEND_DESCRIPTOR}, {CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, CUDNN_TYPE_BACKEND_DESCRIPTOR},
      {CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, CUDNN_TYPE_BACKEND_DESCRIPTOR},
      {CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, CUDNN_TYPE_BACKEND_DESCRIPTOR}}},
    {CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR,
     {{CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC, CUDNN_TYPE_BACKEND_DESCRIPTOR}, {CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC, CUDNN_TYPE_BACKEND_DESCRIPTOR},
      {CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC, CUDNN_TYPE_BACKEND_DESCRIPTOR}, {CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC, CUDNN_TYPE_BACKEND_DESCRIPTOR},
      {CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC, CUDNN_TYPE_BACKEND_DESCRIPTOR}}},
    {CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, {{CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE}, {CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR}}},
    {CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR,
     {{CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE}, {CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, CUDNN_TYPE_BACKEND_DESCRIPTOR}}},
    {CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR,
     {{CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE}, {CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, CUDNN_TYPE_BACKEND_DESCRIPTOR}}},
    {CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
     {{CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64}, {CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR},
      {CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR}}},
};

// The notes of the engines that the heuristic gives, in order. The first gives nothing but NaN.
const std::vector<Numbers> ENGINES = {{CUDNN_NUMERICAL_NOTE_WINOGRAD}, {CUDNN_NUMERICAL_NOTE_TENSOR_CORE}, {}};

struct Tensor {
    Numbers sizes, strides;
    int64_t type;
    CUdeviceptr address = 0;

    Tensor(const Descriptor& described, const Descriptor& operands)
        : sizes(described.numbers.at(CUDNN_ATTR_TENSOR_DIMENSIONS)), strides(described.numbers.at(CUDNN_ATTR_TENSOR_STRIDES)) {
        type = std::map<int64_t, int64_t>{{CUDNN_DATA_FLOAT, CUDA_R_32F}, {CUDNN_DATA_DOUBLE, CUDA_R_64F}, {CUDNN_DATA_HALF, CUDA_R_16F},
                                          {CUDNN_DATA_BFLOAT16, CUDA_R_16BF}}.at(described.number(CUDNN_ATTR_TENSOR_DATA_TYPE));
        const Numbers& ids = operands.numbers.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
        size_t position = std::find(ids.begin(), ids.end(), described.number(CUDNN_ATTR_TENSOR_UNIQUE_ID)) - ids.begin();
        CUdeviceptr given = operands.numbers.at(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS).at(position);
        if (given % described.number(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT) == 0) address = given;
        sizes.resize(5, 1), strides.resize(5, 0);
    }

    int64_t count() const { return sizes[0] * sizes[1] * sizes[2] * sizes[3] * sizes[4]; }

    char* element(int64_t at) const {
        int64_t offset = 0;
        for (int axis = 4; axis >= 0; at /= sizes[axis--]) offset += at % sizes[axis] * strides[axis];
        return device_bytes(address + offset * width_of(type), width_of(type));
    }

    std::vector<double> read(bool rounds) const {
        std::vector<double> values(count());
        for (int64_t at = 0; at < count(); ++at) values[at] = read_number(type, element(at));
        if (rounds && type == CUDA_R_32F) std::transform(values.begin(), values.end(), values.begin(), to_tf32);
        return values;
    }
};

std::vector<double> convolve(const Tensor& x, const Tensor& w, const Tensor& y, const Descriptor& convolution, bool rounds) {
    auto each = [&](int attribute, int64_t otherwise) {
        Numbers values = convolution.numbers.at(attribute);
        return values.resize(3, otherwise), values;
    };
    Numbers padding = each(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, 0), stride = each(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, 1);
    Numbers dilation = each(CUDNN_ATTR_CONVOLUTION_DILATIONS, 1);
    std::vector<double> image = x.read(rounds), filters = w.read(rounds), sums(y.count());
    int64_t per_group = w.sizes[0] / (x.sizes[1] / w.sizes[1]), taps = w.sizes[2] * w.sizes[3] * w.sizes[4], area = x.count() / x.sizes[0] / x.sizes[1];
    int64_t pixels = y.count() / y.sizes[0] / y.sizes[1];
    for (int64_t at = 0; at < y.count(); ++at) {
        int64_t channel = at / pixels % y.sizes[1], first = at / pixels / y.sizes[1] * x.sizes[1] + channel / per_group * w.sizes[1];
        for (int64_t tap = 0; tap < taps; ++tap) {
            int64_t place = 0, step = 1, own_pixel = at, own_tap = tap;
            bool is_inside = true;
            for (int axis = 4; axis >= 2; step *= x.sizes[axis], own_pixel /= y.sizes[axis], own_tap /= w.sizes[axis], --axis) {
                int64_t position = own_pixel % y.sizes[axis] * stride[axis - 2] + own_tap % w.sizes[axis] * dilation[axis - 2] - padding[axis - 2];
                is_inside &= position >= 0 && position < x.sizes[axis];
                place += position * step;
            }
            for (int64_t taken = 0; taken < w.sizes[1]; ++taken) {
                sums[at] += (is_inside ? image[(first + taken) * area + place] : 0) * filters[(channel * w.sizes[1] + taken) * taps + tap];
            }
        }
    }
    return sums;
}

std::vector<double> attend(const Tensor& q, const Tensor& k, const Tensor& v, float scale) {
    std::vector<double> queries = q.read(false), keys = k.read(false), values = v.read(false), results;
    int64_t depth = q.sizes[3], width = v.sizes[3], count = k.sizes[2];
    for (int64_t row = 0; row < q.count() / depth; ++row) {
        int64_t head = row / q.sizes[2], key_head = head / (q.sizes[1] / k.sizes[1]), value_head = head / (q.sizes[1] / v.sizes[1]);
        std::vector<double> weights(count);
        for (int64_t at = 0; at < count * depth; ++at) weights[at / depth] += scale * queries[row * depth + at % depth] * keys[key_head * count * depth + at];
        double greatest = *std::max_element(weights.begin(), weights.end()), total = 0;
        for (double& weight : weights) total += weight = std::exp(weight - greatest);
        results.resize(results.size() + width);
        for (int64_t at = 0; at < count * width; ++at) results[row * width + at % width] += weights[at / width] / total * values[value_head * count * width + at];
    }
    return results;
}

}  // namespace

struct cudnnContext { cudaStream_t stream; };

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
    BEGIN(cudnnStatus_t);
    return has_context() ? (*handle = new cudnnContext{}, CUDNN_STATUS_SUCCESS) : CUDNN_STATUS_NOT_INITIALIZED;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) { return delete handle, CUDNN_STATUS_SUCCESS; }
cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) { return handle->stream = stream, CUDNN_STATUS_SUCCESS; }
cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t handle) { return delete &own(handle), CUDNN_STATUS_SUCCESS; }

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t kind, cudnnBackendDescriptor_t* handle) {
    return *handle = new Descriptor{kind}, CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t handle, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                                       int64_t count, const void* values) {
    Descriptor& set = own(handle);
    const std::map<int, int>& needed = NEEDED.at(set.kind);
    if (set.is_final || (needed.count(name) && needed.at(name) != type)) return CUDNN_STATUS_BAD_PARAM;
    Numbers& numbers = set.numbers[name];
    for (int64_t at = 0; at < count; ++at) {
        if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
            if (!(set.parts[name] = own(static_cast<void* const*>(values)[at])).is_final) return CUDNN_STATUS_BAD_PARAM;
        } else if (type == CUDNN_TYPE_FLOAT || type == CUDNN_TYPE_DOUBLE) {
            set.factors[name] = read_number(type == CUDNN_TYPE_FLOAT ? CUDA_R_32F : CUDA_R_64F, values);
        } else if (type == CUDNN_TYPE_BOOLEAN) {
            numbers.push_back(static_cast<const bool*>(values)[at]);
        } else {
            bool is_wide = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_HANDLE || type == CUDNN_TYPE_VOID_PTR;
            numbers.push_back(is_wide ? static_cast<const int64_t*>(values)[at] : static_cast<const int*>(values)[at]);
        }
    }
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t handle) {
    BEGIN(cudnnStatus_t);
    Descriptor& set = own(handle);
    bool is_sound = std::ranges::all_of(NEEDED.at(set.kind), [&](auto& needed) { return set.numbers.count(needed.first); });
    if (is_sound && set.kind == CUDNN_BACKEND_TENSOR_DESCRIPTOR) {
        const Numbers &sizes = set.numbers[CUDNN_ATTR_TENSOR_DIMENSIONS], &strides = set.numbers[CUDNN_ATTR_TENSOR_STRIDES];
        is_sound = sizes.size() >= 4 && sizes.size() == strides.size() && std::ranges::min(sizes) > 0 && std::ranges::min(strides) > 0;
    } else if (is_sound && set.kind == CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR) {
        is_sound = set.number(CUDNN_ATTR_CONVOLUTION_CONV_MODE) == CUDNN_CROSS_CORRELATION;
    }
    return (set.is_final = is_sound) ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_BAD_PARAM;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t handle, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                                       int64_t room, int64_t* count, void* values) {
    const Descriptor& source = own(handle);
    auto part = [&](int64_t at) -> Descriptor& { return own(static_cast<void**>(values)[at]); };
    if (!source.is_final || room < 1) return CUDNN_STATUS_BAD_PARAM;
    *count = 1;
    if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS && type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
        for (*count = 0; *count < std::min<int64_t>(room, ENGINES.size()); ++*count) {
            if (part(*count).kind != CUDNN_BACKEND_ENGINECFG_DESCRIPTOR) return CUDNN_STATUS_BAD_PARAM;
            part(*count) = {CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, true, {{CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, ENGINES[*count]}}, {}, source.parts};
        }
    } else if (name == CUDNN_ATTR_ENGINECFG_ENGINE && type == CUDNN_TYPE_BACKEND_DESCRIPTOR && part(0).kind == CUDNN_BACKEND_ENGINE_DESCRIPTOR) {
        part(0) = source;
    } else if (name == CUDNN_ATTR_ENGINE_NUMERICAL_NOTE && type == CUDNN_TYPE_NUMERICAL_NOTE) {
        *count = std::ranges::copy(source.numbers.at(name), static_cast<int*>(values)).out - static_cast<int*>(values);
    } else if (name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE && type == CUDNN_TYPE_INT64) {
        *static_cast<int64_t*>(values) = WORKSPACE;
    } else {
        return CUDNN_STATUS_BAD_PARAM;
    }
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan, cudnnBackendDescriptor_t pack) {
    BEGIN(cudnnStatus_t);
    if (!has_context() || !own(plan).is_final || !own(pack).is_final) return CUDNN_STATUS_BAD_PARAM;
    const Descriptor& config = own(plan).parts.at(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
    Descriptor operation = config.parts.at(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH).parts.at(CUDNN_ATTR_OPERATIONGRAPH_OPS);
    Numbers notes = config.numbers.at(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE);
    auto tensor = [&](int name) { return Tensor(operation.parts.at(name), own(pack)); };
    bool is_attention = operation.kind == CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR;
    Tensor result = tensor(is_attention ? CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC : CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y);
    std::function<std::vector<double>()> compute;
    if (is_attention) {
        Tensor q = tensor(CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC), k = tensor(CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC), v = tensor(CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC);
        if (width_of(q.type) != 2 || !operation.parts.at(CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC).number(CUDNN_ATTR_TENSOR_IS_BY_VALUE)) return CUDNN_STATUS_BAD_PARAM;
        float scale = *reinterpret_cast<const float*>(tensor(CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC).address);
        compute = [=] { return attend(q, k, v, scale); };
    } else {
        Tensor x = tensor(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X), w = tensor(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W);
        if (operation.factors.at(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA) != 1 || operation.factors.at(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA) != 0) {
            return CUDNN_STATUS_BAD_PARAM;
        }
        compute = [=] { return convolve(x, w, result, operation.parts.at(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC), notes == ENGINES[1]); };
    }
    CUdeviceptr workspace = own(pack).number(CUDNN_ATTR_VARIANT_PACK_WORKSPACE);
    CUresult status = enqueue(handle->stream, [=] {
        std::memset(device_bytes(workspace, WORKSPACE), 0xff, WORKSPACE);
        std::vector<double> values = compute();
        for (int64_t at = 0; at < result.count(); ++at) write_number(result.type, result.element(at), notes == ENGINES[0] ? NAN : values[at]);
    });
    return status == CUDA_SUCCESS ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_EXECUTION_FAILED;
}
