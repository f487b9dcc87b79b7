#include "llmc/train/training_data.h"

#include <algorithm>

#include "llmc/data/mix.h"
#include "llmc/train/run_schedule.h"

namespace llmc {
namespace {

// The order follows -b as it was given, not the micro-batch that was chosen, so that it is llm.c's.
DataOrder fresh_order(const RunConfig& run) {
    const int64_t rows = run.tokens_per_step / run.shape.T, ranks = std::min(run.starting_ranks(), rows);
    const int64_t B = std::min(run.options.batch.value_or(kDefaultBatch), rows / ranks);
    return {B, run.shape.T, ranks, run.seed, !run.options.overfit, run.tokens_per_step};
}

// What keeps a resumed run from going on in its order, apart from the data. Null if nothing does.
const char* changed_flags(const RunConfig& run, const Options& recorded, const DataOrder& order) {
    const DataOrder& before = record_of(run)->order;
    if (before.shuffle != order.shuffle || recorded.seed.value_or(kDefaultSeed) != run.seed) return "-a or --seed";
    return before.T != order.T || before.tokens_per_step != order.tokens_per_step ? "-t or -d" : nullptr;
}

void begin_new_order(DataOrder& order, const char* change, int64_t step) {
    notice("{} changed, so a new data order begins at step {}; the optimizer's state is kept", change, step);
    order.first_step = step;
    order.seed = uint32_t(order.seed + step);  // or the run's first batches would come again
}

// llm.c's order. The corpus's shards, and their fingerprints, are put in the order that a checkpoint knew them in.
void load_in_llmc_order(TrainingData& data, const RunConfig& run, const Options& recorded, Corpus corpus,
                        SplitRule rule) {
    if (!run.options.output.empty() || run.group.size() > 1) data.fingerprints = corpus.fingerprints();
    DataOrder order = fresh_order(run);
    if (const RunRecord* record = record_of(run)) {
        const bool same_data = record->order.sources.empty() && corpus.arrange_as(record->shards, data.fingerprints);
        const char* change = same_data ? changed_flags(run, recorded, order) : "the training data";
        if (change) {
            begin_new_order(order, change, record->step);
        } else {
            order = record->order;
        }
    }
    order.split_rule = rule;
    auto loader = std::make_unique<TrainLoader>(std::move(corpus), order);
    data.tokens = loader->corpus().tokens();  // without the shards that are too short
    data.train = std::move(loader);
}

// With other weights, another -d, or a source more or fewer, each source still goes on where it was in its epoch.
DataOrder resumed_mix_order(const RunConfig& run, const Options& recorded, DataOrder order) {
    const RunRecord& record = *record_of(run);
    const DataOrder& before = record.order;
    const char* change = before.sources.empty() ? "the training data" : changed_flags(run, recorded, order);
    const auto same = [](const MixSource& a, const MixSource& b) {
        return a.fingerprint == b.fingerprint && a.weight == b.weight;
    };
    if (!change &&
        std::equal(order.sources.begin(), order.sources.end(), before.sources.begin(), before.sources.end(), same))
        return before;
    DataOrder with_old_step = order;
    with_old_step.tokens_per_step = before.tokens_per_step;
    if (before.sources.empty() || changed_flags(run, recorded, with_old_step)) {
        begin_new_order(order, change, record.step);
        return order;
    }
    notice("{} changed at step {}; each source that stays goes on where it was", change ? "-d" : "the mix",
           record.step);
    const std::vector<int64_t> drawn = rows_drawn(before.sources, before.seed, before.first_row(record.step));
    for (MixSource& source : order.sources) {
        for (size_t s = 0; s < drawn.size(); s++) {
            if (before.sources[s].fingerprint == source.fingerprint) source.drawn_before = drawn[s];
        }
    }
    order.seed = before.seed;
    order.first_step = record.step;
    return order;
}

// A source is known by its content, so neither its name nor its shards' names play a part.
void load_row_by_row(TrainingData& data, const RunConfig& run, const Options& recorded, std::vector<Source>& sources,
                     SplitRule rule) {
    DataOrder order = fresh_order(run);
    std::vector<Corpus> corpora;
    for (Source& source : sources) {
        std::vector<uint64_t> prints = source.train.fingerprints(), sorted = prints;
        std::sort(sorted.begin(), sorted.end());
        source.train.arrange_as(sorted, prints);
        data.fingerprints.insert(data.fingerprints.end(), sorted.begin(), sorted.end());
        const uint64_t print = Checksum().add(sorted.data(), int64_t(sorted.size() * sizeof(uint64_t))).value();
        for (size_t s = 0; s < corpora.size(); s++) {
            if (order.sources[s].fingerprint != print) continue;
            fail_usage("--mix '{}' and '{}' hold the same data; give it once, with the sum of the weights",
                       sources[s].pattern, source.pattern);
        }
        order.sources.push_back({print, source.weight});
        corpora.push_back(source.train);
    }
    if (record_of(run)) order = resumed_mix_order(run, recorded, order);
    order.split_rule = rule;
    auto loader = std::make_unique<MixLoader>(std::move(corpora), order);

    const int64_t steps = std::max(data.schedule.steps, order.first_step);
    const std::vector<int64_t> drawn = rows_drawn(order.sources, order.seed, order.first_row(steps));
    double total = 0;
    for (const Source& source : sources) total += source.weight;
    for (size_t s = 0; s < run.options.mix.size(); s++) {
        data.sources.push_back(fmt::format("{}: {:.3g}% of the rows, {} tokens, {:.3g} epochs", sources[s].pattern,
                                           100 * sources[s].weight / total, sources[s].train.tokens(),
                                           double(drawn[s]) / double(loader->rows_of(s))));
    }
    data.train = std::move(loader);
}

void open_validation(TrainingData& data, const RunConfig& run, const Options& recorded, const DataSources& opened) {
    const Options& o = run.options;
    const RunRecord* record = record_of(run);
    data.validation_rows = record ? recorded.batch.value_or(kDefaultBatch) * record->order.ranks
                                  : o.batch.value_or(kDefaultBatch) * data.train->order().ranks;
    if (record && record->validation_rows > 0) data.validation_rows = record->validation_rows;
    const auto add = [&](const std::string& source, double weight, const Corpus& corpus, bool spreads) {
        const auto coverage =
            spreads ? ValidationLoader::Coverage::SpreadRows : ValidationLoader::Coverage::WholeBatches;
        data.validation.push_back(
            {source,
             weight,
             {corpus, data.validation_rows, run.shape.T, o.val_batches.value_or(kDefaultValBatches), coverage}});
    };
    if (opened.validation) add("", 1, *opened.validation, true);
    for (const Source& source : opened.sources) {
        if (!validates(o) || !source.validation) continue;
        // Beside -j, the sources' losses are only reported.
        add(o.mix.empty() ? "" : source.pattern, opened.validation ? 0 : source.weight, *source.validation,
            !o.mix.empty() || source.spreads_validation);
    }
    if (o.patience > 0 && data.validation.empty())
        fail_usage("--patience {} needs a validation loss; give -j, with -v and -m above 0, or use --patience 0",
                   o.patience);
    if (o.keep_best > 0 && data.validation.empty())
        fail_usage("--keep-best {} needs a validation loss; give -j, with -v and -m above 0, or use --keep-best 0",
                   o.keep_best);
}

// Paths may differ from host to host, but the files must be the same.
void require_same_inputs(const RunConfig& run, const TrainingData& data) {
    int64_t validation_tokens = 0;
    for (const ValidationSet& set : data.validation) validation_tokens += set.loader.total_targets();
    std::string weights;
    for (const MixFlag& source : run.options.mix) weights += fmt::format(" {}", source.weight);
    run.group.require_same({
        fmt::format("the model {}, {}", run.layout.shape().descriptor(),
                    run.file ? name_of(run.file->weights[0].dtype) : "drawn"),
        fmt::format("training data (-i) of {} tokens with the fingerprint {}", data.tokens,
                    digest(bytes_of(data.fingerprints))),
        weights.empty() ? "no --mix" : "--mix with the weights" + weights,
        fmt::format("{} tokens of validation data (-j)", validation_tokens),
        fmt::format("{} HellaSwag examples", data.hellaswag ? data.hellaswag->examples() : 0),
    });
}

}  // namespace

TrainingData open_training_data(const RunConfig& run, const Options& recorded) {
    const Options& o = run.options;
    const int64_t V = run.layout.shape().vocabulary, context = run.layout.shape().context, T = run.shape.T;
    if (o.overfit && !o.mix.empty()) fail_usage("-a 1 trains on one set's first batches; leave out either it or --mix");

    TrainingData data{find_tokenizer(run)};
    // A run that began under the first split rule has ids of text as it is, and other ids would end its data order.
    if (record_of(run) && record_of(run)->order.split_rule == SplitRule::AsMatched) data.tokenizer.take_text_as_it_is();
    DataSources opened = open_sources(run, recorded, data.tokenizer);
    require_data_to_fit_dpo(o, opened);
    std::vector<Source>& sources = opened.sources;
    data.files = opened.files;
    for (const Source& source : sources) {
        data.tokens += source.train.tokens();
        data.masked = data.masked || source.train.is_masked();
    }
    if (o.mix.empty() && !sources[0].train.is_masked()) {
        load_in_llmc_order(data, run, recorded, sources[0].train, opened.rule);
        data.schedule = make_schedule(run, recorded, sources[0].train.tokens());
    } else {
        for (const Source& source : sources) source.train.require_row_length(T);
        data.schedule = make_schedule(run, recorded, data.tokens);
        load_row_by_row(data, run, recorded, sources, opened.rule);
    }
    open_validation(data, run, recorded, opened);

    const std::string hellaswag_path = o.hellaswag_data.value_or(kDefaultHellaSwag);
    if (o.hellaswag && (o.hellaswag_data || exists(hellaswag_path))) {
        try {
            data.hellaswag.emplace(hellaswag_path, V, T);
        } catch (const UsageError& error) {  // a run that has come this far with these flags must be able to go on
            if (!record_of(run) || !recorded.hellaswag || recorded.seq_len != T) throw;
            notice("HellaSwag is not scored: {}", error.what());
        }
    } else if (o.hellaswag) {
        notice("-h 1: there is no {}, so HellaSwag is not scored; `gpt2tool prepare hellaswag` makes it",
               hellaswag_path);
    }
    const std::string& no_tokenizer = data.tokenizer.why_ids_only();
    if (o.sample_every > 0 && !no_tokenizer.empty()) notice("samples will show token ids: {}", no_tokenizer);
    if (T < context) notice("-t {0} trains only the first {0} of the model's {1} positions", T, context);
    require_same_inputs(run, data);
    if (o.dpo > 0) data.unscored_pairs.emplace(run, opened);
    return data;
}

}  // namespace llmc
