// Activations as bfloat16, for the products that round. Rounding needs the unit that `rounded_format` names, and may
// turn subnormal numbers into 0, as its products do.
#pragma once

#include "kernels/copy.h"
#include "kernels/window.h"

namespace graphrt {

void round_to_bfloat16(const float* from, Index stride, Index rows, Index columns, uint16_t* to, Index to_stride);

// The images' concatenation along the channels, as bfloat16 and channels-last, and with a 0 after an odd number of
// channels. `window` gives their size. A lone picture of three colours may also have those in planes.
Held rounded_image(Images x, const Window& window);

}  // namespace graphrt
