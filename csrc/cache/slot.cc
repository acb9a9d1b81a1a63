#include "cache/slot.h"

#include "base/error.h"
#include "cache/entry.h"

namespace systolic::cache {
namespace {

constexpr std::string_view kNotSaved = "new programs cannot be saved in the cache ";

std::atomic_flag has_warned;

// Runs `body`. If it raises, that is the process's one warning about the cache, unless there has been one.
template <class Body, class... Parts>
void or_warn(Body body, const Parts&... consequence) {
  try {
    body();
  } catch (const std::exception& error) {
    if (!has_warned.test_and_set()) notify(text(consequence..., ": ", error.what()));
  }
}

// `request` returns the trouble that the tier reports.
template <class Request>
void ask_shared_tier(const Configuration& configuration, Request request) {
  if (!configuration.shared) return;
  or_warn(
      [&] {
        const std::string trouble = request(*configuration.shared);
        check(trouble.empty(), trouble);
      },
      "trouble with the shared cache ", configuration.shared_name);
}

std::string start_of_keys(const Configuration& configuration) { return configuration.machine + "\noptions: "; }

}  // namespace

// Whoever asks XLA for dumps of its passes wants it to compile.
std::shared_ptr<const Configuration> Cache::configuration_for(std::string_view options) const {
  std::shared_ptr<const Configuration> configuration = configuration_;
  const bool dumps = text(configuration->machine, options).find("xla_dump_to") != std::string::npos;
  return dumps ? std::make_shared<const Configuration>() : configuration;
}

void Cache::configure(Configuration configuration) {
  configuration_ = std::make_shared<const Configuration>(std::move(configuration));
}

void Cache::start_preloading(const pjrt::Client& client, std::string_view command) {
  Configuration configuration = *configuration_for({});
  const std::string& path = configuration.folder;
  if (path.empty()) return;
  const auto start = [&] {
    configuration.preloader = std::make_shared<Preloader>(client, path, start_of_keys(configuration), command);
    configuration.preloader->start();
  };
  or_warn(start, "the compilation cache ", path, " is not used");
  configure(std::move(configuration));
}

void Cache::finish_preloading() const {
  if (const auto preloader = configuration_.load()->preloader) preloader->finish();
}

void Cache::finish_sharing() const {
  ask_shared_tier(*configuration_.load(), [](SharedTier& tier) { return tier.finish(); });
}

Slot::Slot(const Cache& cache, std::string_view options, std::string_view program)
    : configuration_(cache.configuration_for(options)),
      key_(text(start_of_keys(*configuration_), options.size(), " ", options, "\n", program)),
      name_(entry_name(key_)) {}

std::shared_ptr<pjrt::Executable> Slot::load(const pjrt::Client& client) {
  const std::string& path = configuration_->folder;
  if (!path.empty()) or_warn([&] { folder_.emplace(path); }, "the compilation cache ", path, " is not used");
  if (folder_) {
    if (auto executable = load_from_folder(client)) return executable;
    or_warn([&] { claim_.emplace(*folder_, name_); }, kNotSaved, path);
    // Whoever had the claim may have compiled it.
    if (auto executable = claim_ ? load_from_folder(client) : nullptr) return executable;
  }
  return load_from_shared_tier(client);
}

std::shared_ptr<pjrt::Executable> Slot::load_from_folder(const pjrt::Client& client) {
  Preloaded found = configuration_->preloader ? configuration_->preloader->take(name_) : Preloaded();
  if (found.key != key_) {
    std::optional<std::string> entry;
    or_warn([&] { entry = folder_->read(name_); }, "the cache ", configuration_->folder, " cannot be read");
    found.executable = load_entry(client, entry, configuration_->folder);
    if (!found.executable) return nullptr;
    found.entry = std::move(*entry);
  }
  claim_.reset();
  note_use();
  // It may have been compiled before the tier was named.
  share(found.entry, /*replaces=*/false);
  return found.executable;
}

std::shared_ptr<pjrt::Executable> Slot::load_from_shared_tier(const pjrt::Client& client) {
  SharedTier::Reply reply;
  ask_shared_tier(*configuration_, [&](SharedTier& tier) { return (reply = tier.fetch(name_)).trouble; });
  std::shared_ptr<pjrt::Executable> executable = load_entry(client, reply.entry, configuration_->shared_name);
  was_shared_ = executable != nullptr;
  if (was_shared_) keep(*reply.entry);
  return executable;
}

std::shared_ptr<pjrt::Executable> Slot::load_entry(const pjrt::Client& client, const std::optional<std::string>& entry,
                                                   std::string_view place) const {
  std::shared_ptr<pjrt::Executable> executable;
  const auto load = [&] {
    const std::optional<Entry> decoded = decode_entry(*entry);
    if (decoded && decoded->key == key_) executable = client.load(decoded->executable);
  };
  if (entry) or_warn(load, "the entry ", name_, " of the cache ", place, " cannot be used, and is replaced");
  return executable;
}

void Slot::store(const pjrt::Executable& executable) {
  if (!claim_ && !configuration_->shared) return;
  std::string entry;
  or_warn([&] { entry = encode_entry(key_, executable.serialize()); }, "compiled programs cannot be saved");
  if (entry.empty()) return;
  keep(entry);
  share(entry, /*replaces=*/true);
}

void Slot::note_use() const {
  if (configuration_->preloader) configuration_->preloader->note_use(name_);
}

void Slot::keep(std::string_view entry) {
  const auto write = [&] {
    claim_->publish(entry);
    note_use();
    folder_->note_growth(std::ssize(entry), configuration_->most_bytes);
  };
  if (claim_ && std::ssize(entry) <= configuration_->most_bytes) or_warn(write, kNotSaved, configuration_->folder);
  claim_.reset();
}

void Slot::share(std::string_view entry, bool replaces) const {
  ask_shared_tier(*configuration_, [&](SharedTier& tier) {
    tier.store(name_, entry, replaces);
    return std::string();
  });
}

}  // namespace systolic::cache
