// NVRTC, whose "cubin" is the source itself, and the host compiler that loading one runs.

#include <dlfcn.h>
#include <nvrtc.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

#include "standin.h"

struct _nvrtcProgram {
    std::string source;
    bool is_virtual = false;
};

static const int CAPABILITIES[] = {75, 80, 86, 89, 90};

static nvrtcResult give(const std::string& text, char* to) { return std::memcpy(to, text.c_str(), text.size() + 1), NVRTC_SUCCESS; }

nvrtcResult nvrtcVersion(int* major, int* minor) { return *major = 0, *minor = 0, NVRTC_SUCCESS; }
nvrtcResult nvrtcGetNumSupportedArchs(int* count) { return *count = std::size(CAPABILITIES), NVRTC_SUCCESS; }
nvrtcResult nvrtcGetSupportedArchs(int* all) { return std::memcpy(all, CAPABILITIES, sizeof CAPABILITIES), NVRTC_SUCCESS; }
nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) { return delete *program, NVRTC_SUCCESS; }
nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram, size_t* size) { return *size = sizeof "as the test asked", NVRTC_SUCCESS; }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram, char* log) { return give("as the test asked", log); }
nvrtcResult nvrtcGetPTXSize(nvrtcProgram program, size_t* size) { return *size = program->source.size() + 1, NVRTC_SUCCESS; }
nvrtcResult nvrtcGetPTX(nvrtcProgram program, char* to) { return give(program->source, to); }

// As documented, there is no cubin for a virtual architecture.
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
    return *size = program->is_virtual ? 0 : program->source.size() + 1, NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* to) { return program->is_virtual ? NVRTC_SUCCESS : give(program->source, to); }

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char*, int, const char* const*, const char* const*) {
    return *program = new _nvrtcProgram{source}, NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
    BEGIN(nvrtcResult);
    int needed = 2;
    for (std::string option : std::vector<std::string>(options, options + count)) {
        needed -= option == "--device-as-default-execution-space" || option == "--fmad=false";
        if (!option.starts_with("--gpu-architecture=")) continue;
        program->is_virtual = option.find("=compute_") != option.npos;
        program->source.insert(0, "#define __CUDA_ARCH__ " + option.substr(option.find('_') + 1) + "0\n");
    }
    if (needed > 0) return NVRTC_ERROR_COMPILATION;
    return NVRTC_SUCCESS;
}

static std::string between(const std::string& text, const std::string& start, const std::string& end) {
    size_t first = text.find(start) + start.size();
    return text.substr(first, text.find(end, first) - first);
}

// Shared arrays come from the running block's memory, and PTX instructions become calls.
static std::string for_host(const std::string& text) {
    std::istringstream lines(text);
    std::string result;
    for (std::string line; std::getline(lines, line); result += line + "\n") {
        if (line.find("__shared__ ") != line.npos) {
            std::string declared = between(line, "__shared__ ", "["), type = declared.substr(0, declared.rfind(' '));
            std::string sizes = "[" + between(line, "[", ";");
            line = "auto& " + declared.substr(type.size()) + " = *(" + type + "(*)" + sizes +
                   ")standin_shared([] { static char site; return &site; }(), sizeof(" + type + sizes + "));";
        } else if (line.starts_with("#define MMA(")) {
            while (line.ends_with('\\')) std::getline(lines, line);
            line = "#define MMA standin_mma";
        } else if (size_t start = line.find("asm(\"cvt."); start != line.npos) {
            bool narrows = line.find("cvt.rn.f16.f32 %0, %1;") != line.npos;
            std::string to = between(line, narrows ? "\"=h\"(" : "\"=f\"(", ")"), from = between(line, narrows ? " \"f\"(" : " \"h\"(", ")");
            line.replace(start, line.find("));") + 3 - start, to + (narrows ? " = standin_to_half(" : " = standin_from_half(") + from + ");");
        }
    }
    return result;
}

struct Translated {
    std::string name, text;
    CUfunc_st function;
};

// Makes the kernel's buffers checked, and adds an entry point that takes its arguments as words.
static Translated translate(const std::string& kernel) {
    std::string bounds = between(kernel, "__launch_bounds__(", ")"), name = between(kernel, bounds + ") ", "(");
    std::istringstream parameters(between(kernel, name + "(", ")"));
    std::string declared, given;
    size_t count = 0;
    for (std::string parameter; std::getline(parameters, parameter, ','); ++count) {
        std::string word = "words[" + std::to_string(count) + "]", type = parameter.substr(0, parameter.find('*'));
        if (parameter.find("* __restrict__") != parameter.npos) {
            parameter = "Checked<" + type + ">" + parameter.substr(parameter.rfind(' '));
            word = "Checked<" + type + ">(" + word + ")";
        } else if (type != parameter) {
            word = "&Checked<" + type + ">(" + word + ")[0]";
        }
        declared += (count ? ", " : "") + parameter;
        given += (count ? ", " : "") + word;
    }
    std::string text = "static void body_" + name + "(" + declared + for_host(kernel.substr(kernel.find(") {\n"))) +
                       "extern \"C\" void " + name + "(const unsigned long long* words) { body_" + name + "(" + given + "); }\n";
    return {name, text, {nullptr, unsigned(std::stoul(bounds)), count}};
}

// Libraries are kept beside the stand-in, named by their text, so that later runs need no compiler.
static void* build(const std::string& text) {
    Dl_info self;
    dladdr(reinterpret_cast<void*>(&build), &self);
    std::string own = std::filesystem::canonical(self.dli_fname);
    std::string path = own + "." + std::to_string(std::hash<std::string>{}(text)), draft = path + "." + std::to_string(gettid());
    if (!std::filesystem::exists(path)) {
        std::ofstream(draft + ".cpp") << text;
        const char* level = std::getenv("STANDIN_OPTIMIZE") ? "-O2" : "-O0";
        std::string command = std::string("g++ -std=c++17 -w -shared -fPIC ") + level + " -include '" DEVICE_CODE "' '" + draft +
                              ".cpp' '" + own + "' -o '" + draft + "'";
        if (std::system(command.c_str()) != 0) return nullptr;
        std::filesystem::rename(draft, path);
        std::filesystem::remove(draft + ".cpp");
    }
    return dlopen(path.c_str(), RTLD_NOW);
}

bool compile_for_host(const std::string& source, std::vector<std::pair<std::string, CUfunction>>& kernels) {
    static std::map<std::pair<size_t, std::string>, CUfunc_st> known;
    static const std::string START = "\nextern \"C\" __global__ ";
    std::string prelude = source.substr(0, source.find(START)), text = for_host(prelude);
    std::vector<std::pair<Translated, CUfunction>> missing;
    std::unique_lock held(state_lock);
    for (size_t at = source.find(START), end; at != source.npos; at = end) {
        end = source.find(START, at + 1);
        std::string kernel = source.substr(at, end - at);
        CUfunction function = &known[{std::hash<std::string>{}(prelude), kernel}];
        Translated translated = translate(kernel);
        kernels.emplace_back(translated.name, function);
        if (!function->enter) {
            text += translated.text;
            missing.emplace_back(translated, function);
        }
    }
    held.unlock();
    void* library = missing.empty() ? nullptr : build(text);
    held.lock();
    for (auto& [translated, function] : missing) {
        if (!library) return false;
        *function = translated.function;
        function->enter = reinterpret_cast<decltype(function->enter)>(dlsym(library, translated.name.c_str()));
    }
    return true;
}
