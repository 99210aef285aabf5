/* All the kernels as one translation unit, so that the compiler reads its intrinsics only once.
 * A file uses only those above it here, so it includes none of them itself. */
#define PY_SSIZE_T_CLEAN
#include <Python.h> /* before any system header */

#include "native/simd.h"
#include "native/pool.c"
#include "native/sampler.c"
#include "native/edits.c"
#include "native/rows.c"
#include "native/hadamard.c"

#include "native/matrix.h"
#include "native/widen.c"
#include "native/shorts.c"
#include "native/pack.c"
#include "native/quantize.c"
#include "native/activations.h"
#include "native/bytes_avx2.c"
#include "native/bytes_avx512.c"
#include "native/activations.c"
#include "native/tile.c"
#include "native/matmul.c"

#include "native/cache.c"
#include "native/traversal.h"
#include "native/softmax.c"
#include "native/traversal.c"
#include "native/attention.c"
#include "native/encoder.c"

#include "native/convolution.c"
#include "native/recurrence.c"

#include "native/arguments.c"
#include "native/call_attention.c"
#include "native/call_encoder.c"
#include "native/call_matrices.c"
#include "native/call_recurrent.c"
#include "native/call_rows.c"
#include "native/module.c"
