// The PTX instructions of generated CUDA, as NVIDIA's manual describes them.
//
// What runs in the background happens as late as is allowed, and spoils its destination meanwhile.
#pragma once

#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <vector>

#define __grid_constant__

#define PTX_VECTORS(name, T)                                                   \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                         \
    struct alignas(16) name##4 { T x, y, z, w; };                              \
    static name##2 make_##name##2(T x, T y) { return {x, y}; }                 \
    static name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
PTX_VECTORS(float, float) PTX_VECTORS(int, int) PTX_VECTORS(uint, unsigned)

static unsigned __cvta_generic_to_shared(const void *cell) { return (const char *)cell - __start_shim_shared; }

template <class T> static T __shfl_sync(unsigned, T value, int lane) { return __shfl(value, lane); }

struct ptx_operand {
    void *place;
    template <class T> ptx_operand(const T &value) : place((void *)&value) {}
    template <class T> T &as() const { return *(T *)place; }
    char *shared() const { return __start_shim_shared + as<unsigned>(); }
};

struct ptx_groups {
    std::deque<std::vector<std::function<void()>>> groups{1};
    void add(std::function<void()> work) { groups.back().push_back(work); }
    void commit() { groups.emplace_back(); }
    void wait(unsigned pending) {
        for (; groups.size() > pending + 1; groups.pop_front())
            for (auto &work : groups.front()) work();
    }
};

static float ptx_half(const void *bits, bool bf16) {
    return bf16 ? shim_number(*(const short *)bits) : shim_number(*(const _Float16 *)bits);
}

static void ptx_mma(const char *text, const ptx_operand *x) {
    unsigned mine[6], all[32][6];
    for (int n = 0; n < 6; n++) mine[n] = x[4 + n].as<unsigned>();
    shim.exchange(mine, all, sizeof mine);
    const int lane = threadIdx.x % 32, size = strstr(text, "s8") ? 1 : 2, each = 4 / size;
    const bool bf16 = strstr(text, "bf16");
    for (int e = 0; e < 4; e++)
        for (int k = 0; k < 8 * each; k++) {
            const int row = lane / 4 + 8 * (e / 2), column = lane % 4 * 2 + e % 2, quad = k / each % 4, late = k / (4 * each);
            auto a = (signed char *)&all[row % 8 * 4 + quad][row / 8 + 2 * late] + k % each * size;
            auto b = (signed char *)&all[column * 4 + quad][4 + late] + k % each * size;
            if (size == 1) x[e].as<int>() += *a * *b;
            else x[e].as<float>() += ptx_half(a, bf16) * ptx_half(b, bf16);
        }
}

static void ptx_ldmatrix(bool turned, const ptx_operand *x) {
    unsigned short rows[32][8];
    if (x[4].as<unsigned>() % 16) __builtin_trap();
    shim.exchange(x[4].shared(), rows, 16);
    const int group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
    for (int n = 0; n < 4; n++) {
        auto at = [&](int k) -> unsigned { return turned ? rows[8 * n + k][group] : rows[8 * n + group][k]; };
        x[n].as<unsigned>() = at(pair) | at(pair + 1) << 16;
    }
}

static char *ptx_swizzled(unsigned address) { return __start_shim_shared + (address ^ (address >> 7 & 7) << 4); }

static float ptx_described(unsigned long long descriptor, bool turned, int across, int k, bool bf16) {
    if (descriptor >> 62 != 1) __builtin_trap();
    const unsigned start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4;
    const unsigned stride = (descriptor >> 32 & 0x3fff) << 4;
    const unsigned offset = turned ? across / 64 * leading + across % 64 * 2 + k / 8 * stride + k % 8 * 128
                                   : across / 8 * stride + across % 8 * 128 + k * 2;
    return ptx_half(ptx_swizzled(start + offset), bf16);
}

static std::function<void()> ptx_wgmma(const char *text, const ptx_operand *x, int operands) {
    const bool held = strstr(text, "}, {");  // the first operand is in four registers
    const int count = operands - (held ? 5 : 2);
    const auto a = held ? 0 : x[count].as<unsigned long long>(), b = x[operands - 1].as<unsigned long long>();
    const bool a_turned = text[strlen(text) - 5] == '1', b_turned = text[strlen(text) - 2] == '1';
    struct { unsigned short all[32][4][2]; } warp{};
    unsigned mine[4];
    for (int n = 0; held && n < 4; n++) mine[n] = x[count + n].as<unsigned>();
    if (held) shim.exchange(mine, warp.all, sizeof mine);
    const bool bf16 = strstr(text, "bf16");
    const int lane = threadIdx.x % 128;
    float *sums = &x[0].as<float>();
    return [=] {
        for (int e = 0; e < count; e++) {
            const int row = lane / 32 * 16 + lane % 32 / 4 + (e & 2) * 4, column = e / 4 * 8 + lane % 4 * 2 + e % 2;
            for (int k = 0; k < 16; k++) {
                const float first = held ? ptx_half(&warp.all[row % 8 * 4 + k / 2 % 4][row / 8 % 2 + k / 8 * 2][k % 2], bf16)
                                         : ptx_described(a, a_turned, row, k, bf16);
                sums[e] += first * ptx_described(b, b_turned, column, k, bf16);
            }
        }
    };
}

// A barrier object that expects one arrival. Its copies land when a thread waits for them.
struct ptx_barrier {
    unsigned phase = 0;
    int bytes = 0;
    bool arrived = false;
    std::vector<std::function<int()>> copies;
    void advance() { if (arrived && !bytes) phase ^= 1, arrived = false; }
    void arrive() {
        if (arrived) __builtin_trap();
        arrived = true, advance();
    }
    void wait(unsigned parity) {
        if (parity != phase) return;
        for (auto &copy : copies) bytes -= copy();
        copies.clear(), advance();
        if (parity == phase) fprintf(stderr, "an mbarrier would wait for ever\n"), __builtin_trap();
    }
};

static ptx_barrier &ptx_barrier_at(const ptx_operand &address) {
    static ptx_barrier all[64];  // a kernel's lie side by side
    if (address.as<unsigned>() % 8) __builtin_trap();
    return all[address.as<unsigned>() / 8 % 64];
}

static std::function<int()> ptx_bulk_copy(const ptx_operand *x, unsigned rank) {
    const shim_tensor_map map = *x[1].as<shim_tensor_map *>();
    const unsigned to = x[0].as<unsigned>();
    int corner[5], count = 1;
    for (unsigned n = 0; n < rank; n++) corner[n] = x[3 + n].as<int>(), count *= map.box[n];
    if (rank != map.rank || to % 1024 || corner[0] % 8) __builtin_trap();
    memset(x[0].shared(), 0xff, 2 * count);
    return [=] {
        for (int e = 0; e < count; e++) {
            const char *from = map.address;
            bool inside = true;
            for (unsigned n = 0, rest = e; n < rank; rest /= map.box[n++]) {
                const unsigned index = corner[n] + rest % map.box[n];
                inside &= index < map.extents[n], from += index * map.strides[n];
            }
            *(short *)ptx_swizzled(to + 2 * e) = inside ? *(const short *)from : 0;
        }
        return 2 * count;
    };
}

static void ptx(const char *text, std::initializer_list<ptx_operand> operands) {
    static ptx_groups all_copies[1024], all_products[1024];
    ptx_groups &copies = all_copies[threadIdx.x], &products = all_products[threadIdx.x];
    const ptx_operand *x = operands.begin();
    auto is = [&](const char *start) { return !strncmp(text, start, strlen(start)); };
    auto last = [&] { return atoi(strrchr(text, ' ')); };
    if (is("cvt.f32.f16")) x[0].as<float>() = x[1].as<_Float16>();
    else if (is("cvt.rn.f16.f32")) x[0].as<_Float16>() = x[1].as<float>();
    else if (is("max.NaN")) x[0].as<float>() = x[1].as<float>() <= x[2].as<float>() || isnan(x[2].as<float>()) ? x[2].as<float>() : x[1].as<float>();
    else if (is("min.NaN")) x[0].as<float>() = x[1].as<float>() >= x[2].as<float>() || isnan(x[2].as<float>()) ? x[2].as<float>() : x[1].as<float>();
    else if (is("ex2.approx")) x[0].as<float>() = exp2f(x[1].as<float>());
    else if (is("mul.rz")) {
        const double exact = double(x[1].as<float>()) * x[2].as<float>();
        x[0].as<float>() = exact;
        x[0].as<int>() -= fabs(x[0].as<float>()) > fabs(exact);
    }
    else if (is("mma.sync")) ptx_mma(text, x);
    else if (is("ldmatrix")) ptx_ldmatrix(strstr(text, ".trans"), x);
    else if (is("cp.async.commit_group")) copies.commit();
    else if (is("cp.async.wait_group")) copies.wait(last());
    else if (is("cp.async.c")) {
        char *to = x[0].shared(), *from = x[1].as<char *>();
        const int size = atoi(strstr(text, "[%1], ") + 6), read = operands.size() > 2 ? x[2].as<int>() : size;
        if (((size_t)to | (size_t)from) % size) __builtin_trap();
        memset(to, 0xff, size);
        copies.add([=] { memset(to, 0, size), memcpy(to, from, read); });
    }
    else if (is("cp.async.bulk.tensor")) ptx_barrier_at(x[2]).copies.push_back(ptx_bulk_copy(x, operands.size() - 3));
    else if (is("mbarrier.init")) ptx_barrier_at(x[0]) = {};
    else if (is("mbarrier.expect_tx")) ptx_barrier_at(x[0]).bytes += x[1].as<int>();
    else if (is("mbarrier.arrive")) ptx_barrier_at(x[0]).arrive();
    else if (strstr(text, "mbarrier.try_wait.parity")) ptx_barrier_at(x[1]).wait(x[2].as<unsigned>()), x[0].as<unsigned>() = 1;
    else if (is("wgmma.mma_async")) products.add(ptx_wgmma(text, x, operands.size()));
    else if (is("wgmma.commit_group")) products.commit();
    else if (is("wgmma.wait_group")) products.wait(last());
    else if (*text && !is("wgmma.fence") && !is("fence.")) fprintf(stderr, "no model of %s\n", text), __builtin_trap();
}
