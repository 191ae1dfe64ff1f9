// Compiles stdin with NVRTC, which needs no GPU, to PTX on stdout. The arguments are its options.

#include <nvrtc.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, const char *const *argv) {
    static char source[1 << 20];
    if (fread(source, 1, sizeof source - 1, stdin) == 0) return 1;

    nvrtcProgram program;
    size_t size;
    if (nvrtcCreateProgram(&program, source, "kernel.cu", 0, NULL, NULL) != NVRTC_SUCCESS) return 1;
    int has_failed = nvrtcCompileProgram(program, argc - 1, argv + 1) != NVRTC_SUCCESS;
    (has_failed ? nvrtcGetProgramLogSize : nvrtcGetPTXSize)(program, &size);
    char *text = malloc(size);
    (has_failed ? nvrtcGetProgramLog : nvrtcGetPTX)(program, text);
    fputs(text, has_failed ? stderr : stdout);
    return has_failed;
}
