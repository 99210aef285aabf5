/* Paged attention. */
#pragma once

#include "cache.h"

/* Stores the rows' keys and values, then attends. Returns false if there is no memory. */
bool attend(const Attention *attention);
