/* All the kernels as one translation unit, so that the compiler reads its intrinsics only once. */
#include "native/arguments.h" /* first, for Python.h */

#include "native/activations.c"
#include "native/arguments.c"
#include "native/attention.c"
#include "native/bytes_avx2.c"
#include "native/bytes_avx512.c"
#include "native/cache.c"
#include "native/matmul.c"
#include "native/module.c"
#include "native/pack.c"
#include "native/pool.c"
#include "native/quantize.c"
#include "native/rows.c"
#include "native/sampler.c"
#include "native/tile.c"
#include "native/visits.c"
#include "native/widen.c"
