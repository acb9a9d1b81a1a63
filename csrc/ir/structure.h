// Primitives that make arrays or move their elements. An `axis` may be negative; lists of axes may not.
#pragma once

#include "base/sharding.h"
#include "ir/number.h"

namespace systolic {

Value full(const Dims& shape, const Operand& fill, DType dtype);
inline Value zeros(const Type& type) { return full(type.shape, 0, type.dtype); }
inline Value zeros_like(const Value& x) { return zeros(x.type()); }
inline Value full_like(const Value& x, const Operand& fill) { return full(x.shape(), fill, x.dtype()); }
// Each element's own index along `axis`. TPUs emulate 64-bit integers, so indices are int32 unless asked otherwise.
Value iota(const Dims& shape, int64_t axis, DType dtype = DType::s32);
inline Value iota(int64_t count, DType dtype = DType::s32) { return iota({count}, 0, dtype); }

// Axis i of x becomes axis axes[i] of the result.
Value broadcast_in_dim(const Value& x, const Dims& shape, const Dims& axes);
// Aligns the last axes, as NumPy does.
Value broadcast_to(const Value& x, const Dims& shape);

Value reshape(const Value& x, const Dims& shape);
inline Value flatten(const Value& x) { return reshape(x, {x.numel()}); }
Value unsqueeze(const Value& x, int64_t axis);
Value squeeze(const Value& x, int64_t axis);

// Axis i of the result is axis order[i] of x.
Value transpose(const Value& x, const Dims& order);
Value swap_axes(const Value& x, int64_t a, int64_t b);
Value move_axis(const Value& x, int64_t from, int64_t to);
Value reverse(const Value& x, const Dims& axes);

// No `steps` means 1 on every axis.
Value slice(const Value& x, const Dims& starts, const Dims& stops, const Dims& steps = {});
Value slice_axis(const Value& x, int64_t axis, int64_t start, int64_t stop, int64_t step = 1);
// The result lacks that axis.
Value slice_at(const Value& x, int64_t axis, int64_t index);
// One scalar start for each axis. Starts are clamped so that the window lies inside x.
Value dynamic_slice(const Value& x, const Values& starts, const Dims& sizes);
Value dynamic_update_slice(const Value& x, const Value& update, const Values& starts);
// The same along one axis.
Value dynamic_slice_axis(const Value& x, int64_t axis, const Value& start, int64_t size);
Value dynamic_update_axis(const Value& x, const Value& update, int64_t axis, const Value& start);

// Negative amounts at the ends crop. No `between` means none.
Value pad(const Value& x, const Operand& fill, const Dims& before, const Dims& after, const Dims& between = {});
Value pad_axis(const Value& x, const Operand& fill, int64_t axis, int64_t before, int64_t after, int64_t between = 0);

Value concatenate(const Values& parts, int64_t axis);
Value stack(const Values& parts, int64_t axis);

Value constrain(const Value& x, int64_t mesh, const Sharding& sharding);

}  // namespace systolic
