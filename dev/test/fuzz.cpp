// libFuzzer's entry: each input goes to every parser. One that is refused with an Error has passed.
#include <sys/mman.h>

#include "dev/test/story.h"
#include "llmc/data/documents.h"
#include "llmc/train/run_log.h"

namespace {

using namespace llmc;

template <class Parse>
void attempt(Parse parse) {
    try {
        parse();
    } catch (const Error&) {
    }
}

std::string as_file(const std::string& bytes) {
    static const std::string path = fmt::format("/proc/self/fd/{}", memfd_create("input", 0));
    File::create(path).append(bytes);
    return path;
}

// No mutation passes a checksum by luck, so the state's header is made to fit whatever follows its arrays.
std::string resealed(std::string bytes) {
    int64_t fields[3] = {};  // the manifest's offset and size, and the checksum
    if (int64_t(bytes.size()) < kHeaderBytes) return bytes;
    memcpy(fields, &bytes[8], sizeof *fields);
    if (fields[0] < kHeaderBytes || fields[0] > int64_t(bytes.size())) return bytes;
    fields[1] = int64_t(bytes.size()) - fields[0];
    memcpy(&bytes[8], fields, sizeof fields);
    const uint64_t seal = Checksum().add(bytes.data(), kHeaderBytes).add(&bytes[fields[0]], fields[1]).value();
    memcpy(&bytes[24], &seal, sizeof seal);
    return bytes;
}

void use_state(const StateFile& state) {
    for (const auto& named : state.arrays) verify_stored(gpt2_layout(state.shape), named.second);
    parse_command_line(state.record.settings);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    const std::string bytes(reinterpret_cast<const char*>(data), size), path = as_file(bytes);
    attempt([&] {
        const ModelFile model(path, gpt2_layout);
        verify_stored(model.layout, {model.weights});
    });
    attempt([&] {
        Tokenizer as_bytes("", {}, kByteVocabulary);
        TrainLoader loader(open_corpus(list_input("-i", path), kByteVocabulary, as_bytes), {2, 4});
        Batch batch(3, 4);
        loader.read(batch, 5, batch.B);
        loader.corpus().fingerprints();
    });
    attempt([&] {
        Tokenizer tokenizer(path, {}, kMaxVocabulary);
        for (const int32_t id : tokenizer.encode("ab abba  b\n", "a text")) tokenizer.decode(id);
    });
    attempt([&] {
        HellaSwag(path, 300, 8).count_correct([](const Batch& b) { return std::vector<float>(b.B * b.T); }, 24);
    });
    attempt([&] { use_state(read_llmc_state(File::open_to_read(path), gpt2_layout({1, 8, 1, 2, 2, 2}))); });
    attempt([&] { use_state(read_state(File::open_to_read(path), gpt2_layout)); });
    attempt([&] { use_state(read_state(File::open_to_read(as_file(resealed(bytes))), gpt2_layout)); });
    attempt([&] { layout_named(bytes.substr(0, bytes.find('\0'))); });
    log_up_to(bytes, 15, true);
    step_in_name(bytes);
    return 0;
}
