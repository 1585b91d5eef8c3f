// The schedule of examples/schedules/staged.tk, by hand: a 64 x 64 tile for each 8 x 8 threads, every thread
// holding 2 x 2 virtual threads of 4 x 4 results, and 8 steps of k at a time in shared memory.
// M and N must be multiples of 64, and K of 8.

__kernel __attribute__((reqd_work_group_size(8, 8, 1)))
void staged(__global const float4 *restrict A, __global const float4 *restrict B, __global float4 *restrict C) {
    __local float4 As[8][16], Bs[8][16];
    const int tx = get_local_id(0), ty = get_local_id(1), bx = get_group_id(0), by = get_group_id(1);
    float4 sums[2][4][2] = {0};

    for (int ko = 0; ko < K / 8; ko++) {
        #pragma unroll
        for (int part = 0; part < 2; part++) {
            const int at = part * 64 + ty * 8 + tx, k = at / 16, column = at % 16;
            As[k][column] = A[(ko * 8 + k) * (M / 4) + by * 16 + column];
            Bs[k][column] = B[(ko * 8 + k) * (N / 4) + bx * 16 + column];
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        #pragma unroll
        for (int k = 0; k < 8; k++) {
            const float4 a[2] = {As[k][ty], As[k][8 + ty]}, b[2] = {Bs[k][tx], Bs[k][8 + tx]};
            #pragma unroll
            for (int vy = 0; vy < 2; vy++) {
                #pragma unroll
                for (int vx = 0; vx < 2; vx++) {
                    sums[vy][0][vx] += a[vy].x * b[vx];
                    sums[vy][1][vx] += a[vy].y * b[vx];
                    sums[vy][2][vx] += a[vy].z * b[vx];
                    sums[vy][3][vx] += a[vy].w * b[vx];
                }
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    #pragma unroll
    for (int vy = 0; vy < 2; vy++) {
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            #pragma unroll
            for (int vx = 0; vx < 2; vx++)
                C[(by * 64 + vy * 32 + ty * 4 + i) * (N / 4) + bx * 16 + vx * 8 + tx] = sums[vy][i][vx];
        }
    }
}
