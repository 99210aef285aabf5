/* Unpacking stored codes into words that are ready to multiply, a cache-sized chunk at a time. */

/* The scales of LANES columns of an FP4 panel. `group` is its place in `fp4_scales`. */
INLINE floats load_fp4_scales(const Matrix *m, ptrdiff_t panel, ptrdiff_t group, int column) {
    const uint16_t *from = m->fp4_scales + group + column;
#if ISA_AVX2
    words halves = (words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)from));
#elif NATIVE_AVX512
    words halves = (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)from));
#else
    typedef uint16_t lane_halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
    words halves = __builtin_convertvector(*(const lane_halves *)from, words);
#endif
    return (floats)(halves << 16) * load(m->scales + panel * PANEL + column);
}

/* A finite float of few bits, from the top of each lane; the lower bits are clear. */
INLINE floats small_float(words top, int exponent_bits) {
    uint32_t rebias = (128 - (1 << (exponent_bits - 1))) << 23, one = 1 << 23;
    words digits = top << 1 >> (9 - exponent_bits);
    floats subnormal = (floats)(digits + rebias + one) - (floats)splat_word(rebias + one);
    floats value = choose((ints)digits < (int32_t)one, subnormal, (floats)(digits + rebias));
    return (floats)((words)value | (top & 0x80000000));
}

/* Input `k` of a block, for LANES columns; an integer's zero point is not yet taken off. */
INLINE floats code_value(Storage storage, const word *block, int k) {
    if (bits_of(storage) == 16) {
        words top = load_words(block + k / 2 * PANEL) << (k % 2 ? 0 : 16) & 0xffff0000;
        if (storage == BFLOAT16) return (floats)top;
        return small_float(top, 5);
    }
    if (bits_of(storage) == 8) {
        words byte = load_words(block + k % 8 * PANEL) >> k / 8 * 8 & 0xff;
        if (storage == FP8) return small_float(byte << 24, 4);
        return to_floats(byte);
    }
    words nibble = load_words(block + k % 4 * PANEL) >> k / 4 * 4 & 0xf;
    if (storage == FP4) return small_float(nibble << 28, 2);
    return to_floats(nibble << (storage == ODD_INT4));
}

INLINE void widen_to_floats(Storage storage, const Matrix *m, ptrdiff_t panel, int first, int end,
                            const word *codes, word *to) {
    ptrdiff_t group = (panel * m->groups + first / m->group_size) * PANEL;
    int left_in_group = m->group_size - first % m->group_size;
    for (int start = first; start < end; start += BLOCK, codes += bits_of(storage) * PANEL) {
        _Pragma("GCC unroll 4") for (int k = 0; k < BLOCK; k++, to += PANEL) {
            UNROLLED for (int column = 0; column < PANEL; column += LANES) {
                floats value = code_value(storage, codes + column, k);
                if (has_zeros(storage)) value -= to_floats(load_bytes(m->zeros + group + column));
                if (storage == FP4) value *= load_fp4_scales(m, panel, group, column);
                else if (storage >= FP8) value *= load(m->scales + group + column);
                store_words(to + column, (words)value);
            }
            if (storage >= FP8 && !--left_in_group) group += PANEL, left_in_group = m->group_size;
        }
    }
}

/* Bytes of code - zero + BYTE_ZERO. None overflows, so a word's four are added at once. */
INLINE void widen_to_bytes(int shift, const Matrix *m, ptrdiff_t panel, int first, int end,
                           const word *codes, word *to) {
    for (int start = first; start < end; start += BLOCK, codes += 4 * PANEL, to += 8 * PANEL) {
        const uint8_t *zeros = m->zeros + (panel * m->groups + start / m->group_size) * PANEL;
        UNROLLED for (int column = 0; column < PANEL; column += LANES) {
            words offsets = (BYTE_ZERO - load_bytes(zeros + column)) * 0x01010101;
            UNROLLED for (int j = 0; j < 8; j++) {
                words nibbles = load_words(codes + j % 4 * PANEL + column) >> j / 4 * 4;
                store_words(to + j * PANEL + column, ((nibbles & 0x0f0f0f0f) << shift) + offsets);
            }
        }
    }
}

/* No product overflows its byte, so two are multiplied at once. The sum may wrap around. */
INLINE void widen_two_level(int inputs, const word *codes, word *to) {
    typedef uint16_t halves __attribute__((vector_size(4 * LANES)));
    typedef uint8_t quarters __attribute__((vector_size(4 * LANES)));
    for (; inputs; inputs -= BLOCK, codes += 5 * PANEL, to += 8 * PANEL) {
        UNROLLED for (int column = 0; column < PANEL; column += LANES) {
            halves factors = (halves)load_words(codes + 4 * PANEL + column);
            halves multipliers = factors & 0xff, offsets = (factors & 0xff00) | factors >> 8;
            words lines[4];
            UNROLLED for (int j = 0; j < 4; j++) lines[j] = load_words(codes + j * PANEL + column);
            UNROLLED for (int j = 0; j < 8; j++) {
                halves products = (halves)(lines[j % 4] >> j / 4 * 4 & 0x0f0f0f0f) * multipliers;
                quarters bytes = (quarters)products + (quarters)offsets;
                store_words(to + j * PANEL + column, (words)bytes);
            }
        }
    }
}

/* Bytes of twice the value + BYTE_ZERO, looked up by code. */
INLINE void widen_fp4(int inputs, const word *codes, word *to) {
#ifdef INTRINSIC
    static const uint8_t by_code[16] = {128, 129, 130, 131, 132, 134, 136, 140,
                                        128, 127, 126, 125, 124, 122, 120, 116};
    words table;
    for (size_t i = 0; i < sizeof table; i += 16) memcpy((char *)&table + i, by_code, 16);
    for (; inputs; inputs -= BLOCK, codes += 4 * PANEL, to += 8 * PANEL) {
        UNROLLED for (int column = 0; column < PANEL; column += LANES) {
            UNROLLED for (int j = 0; j < 8; j++) {
                words nibbles = load_words(codes + j % 4 * PANEL + column) >> j / 4 * 4;
                native_ints index = (native_ints)(nibbles & 0x0f0f0f0f);
                store_words(to + j * PANEL + column,
                            (words)INTRINSIC(shuffle_epi8)((native_ints)table, index));
            }
        }
    }
#endif
}

/* The scales of those bytes, a line for each group that inputs `first` up to `end` touch. */
static void widen_fp4_scales(const Matrix *m, ptrdiff_t panel, int first, int end, float *to) {
    for (int g = first / m->group_size; g * m->group_size < end; g++, to += PANEL) {
        ptrdiff_t group = (panel * m->groups + g) * PANEL;
        UNROLLED for (int column = 0; column < PANEL; column += LANES)
            store(to + column, load_fp4_scales(m, panel, group, column) * 0.5f);
    }
}

/* Inputs `first` up to `end` of a panel (counted over all experts), as floats. Only for narrower
 * codes that `shorten_panel` has not turned into integers. */
void widen_panel(const Matrix *m, ptrdiff_t panel, int first, int end, word *to) {
    const word *codes = codes_at(m, panel, first);
    switch (m->storage) { /* each case gets code of its own */
    case BFLOAT16: widen_to_floats(BFLOAT16, m, panel, first, end, codes, to); break;
    case FLOAT16: widen_to_floats(FLOAT16, m, panel, first, end, codes, to); break;
    case FP8: widen_to_floats(FP8, m, panel, first, end, codes, to); break;
    case INT8: widen_to_floats(INT8, m, panel, first, end, codes, to); break;
    case INT4: widen_to_floats(INT4, m, panel, first, end, codes, to); break;
    case FP4: widen_to_floats(FP4, m, panel, first, end, codes, to); break;
    default: widen_to_floats(ODD_INT4, m, panel, first, end, codes, to);
    }
}

/* The same inputs as lines that are ready to multiply: in place if they are stored so, and
 * otherwise widened into `to`. */
const word *open_panel(const Matrix *m, ptrdiff_t panel, int first, int end, word *to) {
    const word *codes = codes_at(m, panel, first);
    if (bits_of(m->storage) * inputs_per_word(m->arithmetic) == 32) return codes;
    if (m->arithmetic < BYTE_PRODUCTS) widen_panel(m, panel, first, end, to);
    else if (m->storage == INT4) widen_to_bytes(0, m, panel, first, end, codes, to);
    else if (m->storage == ODD_INT4) widen_to_bytes(1, m, panel, first, end, codes, to);
    else if (m->storage == FP4) widen_fp4(end - first, codes, to);
    else widen_two_level(end - first, codes, to);
    return to;
}
