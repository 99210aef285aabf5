/* The causal convolution, and what it shares with the recurrence: a step's rows and slots. */

typedef struct {
    int rows, sequences, slot_floats;
    const int32_t *positions, *sequence_of_row, *first_rows;
    const int32_t *slots; /* [sequences][2]: the one that is read, and the one that is written */
    float *states;        /* [slots][slot_floats] */
    const float *x;       /* [rows][inputs] */
    float *y;             /* [rows][outputs] */
} RecurrentStep;

/* NULL if the sequence starts in this step, when its state is zeros. */
INLINE const float *old_state(const RecurrentStep *step, int sequence) {
    if (!step->positions[step->first_rows[sequence]]) return NULL;
    return step->states + (ptrdiff_t)step->slots[2 * sequence] * step->slot_floats;
}

INLINE float *new_state(const RecurrentStep *step, int sequence) {
    return step->states + (ptrdiff_t)step->slots[2 * sequence + 1] * step->slot_floats;
}

#define MAX_TAPS 16

/* A slot holds the inputs of the last taps - 1 tokens, the oldest first. */
typedef struct {
    RecurrentStep step;
    int taps, channels, silu;
    const float *weight, *bias; /* [taps][channels] and [channels] */
} Convolution;

static void convolve_row(const Convolution *c, int row, float *y) {
    const RecurrentStep *step = &c->step;
    const ptrdiff_t width = c->channels;
    const int sequence = step->sequence_of_row[row], first_row = step->first_rows[sequence];
    const float *history = old_state(step, sequence), *inputs[MAX_TAPS]; /* NULL: zeros */
    for (int tap = 0, source = row + 1 - c->taps; tap < c->taps; tap++, source++) {
        if (source >= first_row) inputs[tap] = step->x + source * width;
        else inputs[tap] = history ? history + (tap + row - first_row) * width : NULL;
    }
    for (int i = 0, left = c->channels; left > 0; i += LANES, left -= LANES) {
        floats sum = load_first(c->bias + i, left, 0);
        for (int tap = 0; tap < c->taps; tap++) {
            floats input = inputs[tap] ? load_first(inputs[tap] + i, left, 0) : splat(0);
            sum = multiply_add(input, load_first(c->weight + tap * width + i, left, 0), sum);
        }
        store_first(y + i, left, c->silu ? silu(sum) : sum);
    }
    if (row + 1 < step->first_rows[sequence + 1]) return;
    float *kept = new_state(step, sequence);
    for (int tap = 1; tap < c->taps; tap++, kept += width) {
        if (inputs[tap]) memcpy(kept, inputs[tap], sizeof(float) * width);
        else memset(kept, 0, sizeof(float) * width);
    }
}

static void convolve_task(const void *argument, int first, int end, int thread) {
    const Convolution *c = argument;
    for (int row = first; row < end; row++) {
        float *y = c->step.y + (ptrdiff_t)row * c->channels;
        if (c->step.positions[row] < 0) memset(y, 0, sizeof(float) * c->channels);
        else convolve_row(c, row, y);
    }
}
