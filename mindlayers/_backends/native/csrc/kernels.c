/* All the kernels. This file is compiled once for each instruction set, with TABLE as the name of
 * that set's table. Each part may use those before it. */

// clang-format off
#include "simd.h"
#include "functions.h"
#include "arrays.h"
#include "formulas.h"
#include "panels.h"
#include "product.h"
#include "matmul.h"
#include "integers.h"
#include "windows.h"
#include "winograd.h"
#include "depthwise.h"
#include "convolution.h"
#include "bands.h"
#include "pooling.h"
#include "gathering.h"
#include "channels.h"
#include "rows.h"
#include "random.h"
#include "attention.h"
#include "recurrent.h"
#include "optimizers.h"
// clang-format on

#define ENTRY(name) name,
kernel *const TABLE[] = {KERNELS(ENTRY)};
