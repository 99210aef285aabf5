/* The rotation that `kernels.hadamard` defines, as a fast Walsh-Hadamard transform. */

#define MAX_RADIX (LANES == 16 ? 16 : 8) /* the vectors that a pass holds in registers */
#define MIN_ROTATION 16                  /* a whole vector in every instruction set */

typedef struct {
    const float *factors; /* [width]; NULL: no rotation */
    int width;            /* a power of two */
} Rotation;

INLINE floats mix_lanes(floats x) {
    UNROLLED for (int distance = 1; distance < LANES; distance *= 2) {
        floats signs = choose((lane_numbers() & distance) != 0, splat(-1), splat(1));
        x = multiply_add(x, signs, partners(x, distance));
    }
    return x;
}

/* Mixes `radix` vectors, `stride` floats apart. A stride of one vector mixes their lanes too. */
INLINE void mix_vectors(int radix, int stride, const float *factors, float *x) {
    floats v[MAX_RADIX];
    UNROLLED for (int i = 0; i < radix; i++) {
        v[i] = load(x + i * stride);
        if (factors) v[i] *= load(factors + i * stride);
        if (stride == LANES) v[i] = mix_lanes(v[i]);
    }
    UNROLLED for (int distance = 1; distance < radix; distance *= 2) {
        UNROLLED for (int i = 0; i < radix; i++) {
            if (i & distance) continue;
            floats first = v[i], second = v[i + distance];
            v[i] = first + second, v[i + distance] = first - second;
        }
    }
    UNROLLED for (int i = 0; i < radix; i++) store(x + i * stride, v[i]);
}

INLINE void mix_row(int radix, int stride, Rotation first_pass, float *x, int count) {
    for (int start = 0; start < count; start += radix * stride) {
        if (stride == LANES) {
            const float *factors = first_pass.factors;
            mix_vectors(radix, LANES, factors ? factors + (start & (first_pass.width - 1)) : NULL,
                        x + start);
        } else {
            for (int i = start; i < start + stride; i += LANES)
                mix_vectors(radix, stride, NULL, x + i);
        }
    }
}

static void transform(Rotation rotation, float *x, int count) {
    int stride = LANES, radix = rotation.width / LANES;
    for (; radix > MAX_RADIX; stride *= MAX_RADIX, radix /= MAX_RADIX)
        mix_row(MAX_RADIX, stride, rotation, x, count);
    if (radix == MAX_RADIX) mix_row(MAX_RADIX, stride, rotation, x, count);
    else if (radix == 8) mix_row(8, stride, rotation, x, count);
    else if (radix == 4) mix_row(4, stride, rotation, x, count);
    else if (radix == 2) mix_row(2, stride, rotation, x, count);
    else mix_row(1, LANES, rotation, x, count);
}

/* In place, on a whole number of blocks. */
INLINE void rotate(Rotation rotation, float *x, int count) {
    if (rotation.factors) transform(rotation, x, count);
}

INLINE void unrotate(Rotation rotation, float *x, int count) {
    if (!rotation.factors) return;
    transform((Rotation){NULL, rotation.width}, x, count);
    for (int i = 0; i < count; i += LANES)
        store(x + i, load(x + i) * load(rotation.factors + (i & (rotation.width - 1))));
}
