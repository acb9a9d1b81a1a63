// Makes XLA compute floats op by op, as they are written.
//
// XLA's algebraic simplifier treats floats much as real numbers, and its code generators contract a product and a sum
// into one multiply-add. Each such rewrite matches an op together with the op that made its operand:
//
//   As written                       Becomes                     So that
//   a * b + c                        fma(a, b, c)                a * b has two values, and y - y.min() is negative
//   x + C + D, C - x + D, x * C * D  x + (C + D), ...            1 - p + 1e-8 is 0 at p = 1
//   scatter_add(x, u) + y            scatter_add(x + y, u)       y is lost where x and u cancel
//   x / C, mask / s                  x * (1 / C), ...            41 / 41 is below 1
//   a / b / c, a / (b / c)           a / (b * c), a * c / b      a finite quotient overflows
//   a / exp(b), a / sqrt(b), ...     a * exp(-b), a * rsqrt(b)   an overflow vanishes, and x / sqrt(x * x) exceeds 1
//   exp(a) * exp(b), pow(exp(a), b)  exp(a + b), exp(a * b)      an overflow vanishes
//   log(exp(a)), log(pow(a, b))      a, b * log(abs(a))          an infinity or a NaN vanishes
//   sqrt(a * a)                      abs(a)                      an overflow vanishes
//   x * mask                         where(mask, x, 0)           a NaN vanishes
//   abs(x) >= 0, x * x >= 0          true                        a NaN vanishes
//   atan2(0, 0), log(0 + 0i)         NaN                         the angle of a zero that it can foresee is lost
//
// Wherever such a pair could form, this pass subtracts 0 from the operand. That changes no value, and the zero comes
// from behind a barrier, so no compiler can take it out. Unlike a barrier on the operand itself, it still fuses. Adding
// -0.0 would not do: XLA turns 0 + z into z, and a constant zero would change its sign.
//
// Two multiply-adds are left to XLA, since they change only last bits within one op: a sum of squares or exponentials,
// whose terms cannot cancel, and a product that its lowering has marked (contractions.h).
#pragma once

#include "ir/program.h"

namespace systolic::tuning {

// The program must hold no calls.
std::shared_ptr<const Program> with_exact_floats(const Program& program);

}  // namespace systolic::tuning
