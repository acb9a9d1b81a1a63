#include "runtime/events.h"

#include <utility>

namespace systolic::runtime {
namespace {

thread_local std::vector<Event> undelivered;
Span::Opener span_opener = nullptr;

}  // namespace

void Events::report(Event event) const {
  if (observer_ && (reports_everything || std::holds_alternative<NewProgram>(event)))
    undelivered.push_back(std::move(event));
}

void Events::deliver() const {
  if (!undelivered.empty()) observer_(std::exchange(undelivered, {}));
}

void Span::set_opener(Opener opener) { span_opener = opener; }

Span::Span(const char* name) : open_(span_opener != nullptr ? span_opener(name) : nullptr) {}

}  // namespace systolic::runtime
