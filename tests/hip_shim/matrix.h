// AMD's matrix instructions, with the layouts of its instruction set manuals.
#pragma once

static inline float shim_number(_Float16 x) { return x; }
static inline float shim_number(short bf16) { return __builtin_bit_cast(float, (unsigned)bf16 << 16); }
static inline int shim_number(signed char x) { return x; }

// A lane holds part of row `lane % 16` of A and of that column of B. On RDNA3 that is all of it, twice over.
template <class Element, class Operand, class Sums> static Sums shim_product(Operand a, Operand b, Sums sums) {
    constexpr int held = sizeof a / sizeof(Element), count = sizeof sums / 4;
    Element as[SHIM_WAVE][held], bs[SHIM_WAVE][held];
    shim.exchange(&a, as, sizeof a), shim.exchange(&b, bs, sizeof b);
    const int lane = threadIdx.x % SHIM_WAVE, group = lane / 16;
    for (int e = 0; e < count; e++) {
        const int row = held == 16 ? 2 * e + group : count * group + e;
        for (int part = 0; part < SHIM_WAVE / 16; part++)
            for (int k = 0; k < held && (held < 16 || part == group); k++)
                sums[e] += shim_number(as[16 * part + row][k]) * shim_number(bs[16 * part + lane % 16][k]);
    }
    return sums;
}

#if defined(__gfx1100__)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32 shim_product<_Float16>
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32 shim_product<short>
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(sign, a, other, b, c, clamp) shim_product<signed char>(a, b, c)
#elif defined(__gfx1201__)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12 shim_product<_Float16>
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12 shim_product<short>
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(sign, a, other, b, c, clamp) shim_product<signed char>(a, b, c)
#else
#define __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, ...) shim_product<_Float16>(a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, ...) shim_product<short>(a, b, c)
#define __builtin_amdgcn_mfma_i32_16x16x16i8(a, b, c, ...) shim_product<signed char>(a, b, c)
#define __builtin_amdgcn_mfma_i32_16x16x32_i8(a, b, c, ...) shim_product<signed char>(a, b, c)
#endif
