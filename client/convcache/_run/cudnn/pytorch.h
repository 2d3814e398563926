/* Describes what a search depends on besides its graph: PyTorch's settings, and the GPU. */
#pragma once

#include "../preload/channel.h"

#define PYTORCH_LIBRARY "libtorch_cuda.so"

/* Adds JSON fields, and leaves out what it cannot read. `site` is an address in PyTorch. */
void describe_surroundings(const void *site, struct text *text);
