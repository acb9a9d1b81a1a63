// The attributes of each primitive that has some. pack() makes a node's words of one, and `as<T>()` reads them back.
#pragma once

#include "base/sharding.h"
#include "ir/elementwise.h"
#include "ir/gather.h"
#include "ir/kernels.h"
#include "ir/reduce.h"

namespace systolic::attributes {

// constant, number. A scalar has one entry.
struct Literal {
  Dims bits;
};

// iota, concatenate, sort.
struct Axis {
  int64_t axis;
};

// broadcast, transpose, reverse, reduce_many.
struct Axes {
  Dims axes;
};

struct Constraint {
  int64_t mesh;
  Sharding sharding;
};

// A mul from contractible_mul(). Any other has no attributes.
struct Contractible {
  bool is_contractible;
};

struct Compare {
  Comparison comparison;
  bool is_total_order;
};

struct Slice {
  Dims starts;
  Dims stops;
  Dims strides;
};

struct Pad {
  Dims before;
  Dims after;
  Dims between;
};

struct Gather {
  IndexAxes axes;
  Dims slice_sizes;
};

struct Scatter {
  IndexAxes axes;
  Combiner combiner;
  bool is_unique;
};

struct Reduce {
  Combiner combiner;
  Dims axes;
};

// reduce_window_many and select_and_scatter have just a Window. All three's are complete.
struct ReduceWindow {
  Combiner combiner;
  Window window;
};

struct Dot {
  DotAxes axes;
  Precision precision;
};

struct Convolve {
  Convolution how;
  Precision precision;
};

struct Fft {
  FftKind kind;
  Dims lengths;
};

// triangular_solve has a TriangularSystem, and collective a Collective.
struct Cholesky {
  bool is_lower;
};

struct Result {
  int64_t index;
};

struct TopK {
  int64_t k;
};

struct CustomCall {
  std::string target;
  std::string config;
};

// while_loop, branch, call. The inputs after the operands are the functions' captures.
struct Control {
  int64_t operand_count;
};

}  // namespace systolic::attributes
