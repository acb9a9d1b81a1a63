#pragma once

#include "ir/value.h"

namespace systolic::ops {

// A QR factorisation as LAPACK's geqrf leaves it.
struct Reflectors {
  // R from the diagonal on, and below it each reflector's vector without its leading 1.
  Value packed;
  // [batch..., k]: Q is the product of the reflectors 1 - tau v v^H.
  Value taus;

  // The first `count` columns of Q.
  Value q(int64_t count) const;
  // The first `count` rows of R.
  Value r(int64_t count) const;
};

Reflectors householder_qr(const Value& a);

}  // namespace systolic::ops
