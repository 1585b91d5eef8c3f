// Calls the export of kernels.tk, and prints how each result compares with plain loops.
// The header that HOST names supplies `Buffer`, `start`, `upload`, `download` and `stop` for one API.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"
#include HOST

static kernels_module* module;

static void report(const char* what, kernels_status status) {
    printf("%s: %d %s\n", what, (int)status, status ? kernels_message(module) : "");
}

static void compare(const char* what, kernels_status status, Buffer result, const void* expected, size_t bytes) {
    void* got = calloc(bytes + 1, 1);
    if (status || (status = kernels_finish(module))) report(what, status);
    if (bytes) download(result, got, bytes);
    printf("%s: %s\n", what, memcmp(got, expected, bytes) ? "wrong" : "right");
    free(got);
}

static float a[40000], b[40000], c[40000];
static int32_t u[5000], v[5000];

static void matmul(int M, int N, int K) {
    for (int i = 0; i < M * N; ++i) {
        c[i] = 0;
        for (int k = 0; k < K; ++k) c[i] += a[i / N * K + k] * b[k * N + i % N];
    }
    Buffer C = upload(a, 4 * M * N);
    compare("matmul", kernels_matmul(module, upload(a, 4 * M * K), upload(b, 4 * K * N), C, M, K, N), C, c, 4 * M * N);
}

static void center(int M, int N, bool flip) {
    float total = 0;
    for (int i = 0; i < M * N; ++i) total += a[i];
    for (int j = 0; j < N; ++j) {
        float sum = 0;
        for (int i = 0; i < M; ++i) sum += a[i * N + j];
        for (int i = 0; i < M; ++i) c[j * M + i] = 0.5f * (a[(flip ? M - 1 - i : i) * N + j] - sum + total);
    }
    Buffer Y = upload(b, 4 * M * N);  // as an f16, the gain is one half
    compare("center", kernels_center(module, upload(a, 4 * M * N), Y, 0.50001f, flip, M, N), Y, c, 4 * M * N);
}

static void spread(int N, int steps, int calls) {
    for (int i = 0; i < N; ++i) u[i] = i * 7 % 1000;
    Buffer U = upload(u, 4 * N);
    kernels_status status = KERNELS_OK;
    for (int call = 0; call < calls && !status; ++call) {
        status = kernels_spread(module, U, steps, N);
        for (int t = 0; t < steps; ++t) {
            for (int i = 1; i < N - 1; ++i) v[i] = (u[i - 1] + u[i + 1] + t) % 1000;
            for (int i = 1; i < N - 1; ++i) u[i] = v[i];
        }
    }
    compare("spread", status, U, u, 4 * N);
}

static void shrink(int N) {
    for (int i = 0; i < N; ++i) u[i] = i;
    Buffer U = upload(u, 4 * N), rounds = upload(u + 5, 4);
    for (int i = 0; i < N; ++i) u[i] = i >> 9;
    compare("shrink", kernels_shrink(module, U, rounds, N), U, u, 4 * N);
    compare("rounds", KERNELS_OK, rounds, &(int32_t){9}, 4);
}

static void gather(void) {
    Buffer table = upload("abcde", 5), result = upload("...", 3);
    kernels_gather(module, table, upload((int32_t[]){4, 5, 0}, 12), result, 5, 3);
    report("outside", kernels_finish(module));
    compare("gather", kernels_gather(module, table, upload((int32_t[]){4, 1, 0}, 12), result, 5, 3), result, "eba", 3);
}

int main(void) {
    for (int i = 0; i < 40000; ++i) a[i] = i * 5 % 7 - 3, b[i] = i * 3 % 11 - 5;
    const kernels_status status = start(&module);
    report("create", status);
    if (!status) {
        matmul(67, 130, 45), matmul(128, 64, 32), matmul(3, 5, 0), matmul(0, 5, 4);
        center(5, 3, false), center(90, 301, true), center(5, 3, true);
        spread(1001, 150, 1), spread(300, 2, 40), spread(1, 3, 1);
        shrink(5000);
        gather();
        Buffer X = upload(a, 64), Y = upload(a, 64);
        report("negative", kernels_matmul(module, X, X, Y, 4, -4, 4));
        report("assert", kernels_center(module, X, Y, -1, false, 4, 4));
        report("overlap", kernels_matmul(module, X, Y, Y, 4, 4, 4));
        report("null", kernels_matmul(module, X, (Buffer)0, Y, 4, 4, 4));
#ifdef CL_MEM_WRITE_ONLY
        Buffer in = clCreateBuffer(context, CL_MEM_READ_ONLY | CL_MEM_COPY_HOST_PTR, 64, a, NULL);
        Buffer out = clCreateBuffer(context, CL_MEM_WRITE_ONLY, 64, NULL, NULL);
        Buffer odd = clCreateBuffer(context, CL_MEM_USE_HOST_PTR, 64, (uintptr_t)a % 16 ? a : a + 1, NULL);
        report("write-only", kernels_matmul(module, X, X, out, 4, 4, 4));
        report("read-only", kernels_matmul(module, X, X, in, 4, 4, 4));
        report("unreadable", kernels_matmul(module, out, X, Y, 4, 4, 4));
        report("unaligned", kernels_matmul(module, odd, X, Y, 4, 4, 4));
        report("readable", kernels_matmul(module, in, in, Y, 4, 4, 4));
#endif
    }
    kernels_destroy(module);
    stop();
    return 0;
}
