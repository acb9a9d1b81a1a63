#pragma once

#include <cstddef>
#include <cstdint>

namespace systolic::cuts {

// Every threshold that decides where programs end and which are padded.
struct Limits {
  // Loops, in ops. Iterations shorter than this share a program, since a launch costs as much as dozens of ops.
  size_t shortest_window = 24;
  // The same for a loop that updates nothing, whose count would otherwise be part of its program.
  size_t shortest_period = 4;
  // A few uses of one weight are common in a model, and cutting there would only keep its step from being fused.
  size_t repeats_in_autograd = 6;
  size_t first_period_search = 512;
  // A window may hold this many, and more for each weight or cache that it uses.
  size_t longest_window = 4096;
  size_t ops_per_state = 64;

  // Pending work keeps its uploaded batches alive.
  int64_t most_uploaded_bytes = int64_t{1} << 30;
  // So many threads may leave work pending, or hand it on from one to the next, before it runs.
  size_t most_threads_pending = 8;
  // A job that is smaller than this, weights included, has no memory to save by checkpointing. With the weights
  // counted, a real model is cut at every block however short its batch.
  int64_t least_bytes_to_recompute = 128 << 20;
  // Enough to keep the device busy while the host records the next step. Each one holds its outputs' memory.
  size_t launches_ahead = 3;

  // Stages, in units of compile time. An elementwise op weighs 1.
  int64_t product_weight = 64;
  // Work that is no heavier than this along any path from the inputs counts as preparing the steady part's inputs.
  int64_t prelude_depth = 48;
  // Less steady work than this compiles about as fast as the two small programs would.
  int64_t least_steady_weight = 128;

  // Glue: so many wirings among the latest programs that have the same kinds of op, and at least `least_glue` ops.
  // Fewer do if the operands of a concatenation vary in number, which variants of one model seldom make them.
  size_t wirings_of_glue = 8;
  size_t wirings_of_ragged_glue = 3;
  size_t programs_in_trend = 12;
  size_t least_glue = 48;
  // A program that recurs this often among those is compiled whole.
  int64_t repeats_of_steady = 3;
  size_t largest_glue_piece = 16;
  size_t glue_launches_ahead = 16;

  // Padding. Below this, a size is rounded up all the way: TPUs work on tiles of 128, and a short prompt should not
  // pass through three buckets.
  int64_t least_capacity = 64;
  // A program with this many ops, or products, is worth avoiding a single compile of.
  size_t costly_ops = 400;
  int64_t costly_products = 4;
  // Sizes that have stayed the same this often get a program of their own.
  int64_t repeats_for_exact = 16;
  size_t most_unlike_layers = 8;
  // An array is a table, and is not padded, if it is this large and this many times what is read or written. Past so
  // many sizes of them, they are taken for one array that changes.
  int64_t least_table_bytes = 1 << 20;
  int64_t least_table_ratio = 8;
  size_t most_tables = 64;

  // How much a History holds.
  size_t remembered_wirings = 64;
  size_t remembered_forms = 128;
  size_t remembered_paddings_per_form = 12;
  size_t remembered_prologues = 8;
};

}  // namespace systolic::cuts
