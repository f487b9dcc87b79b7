#include <gtest/gtest.h>

#include "llmc/checkpoint/run_folder.h"
#include "llmc/infer/sampler.h"
#include "llmc/train/mfu.h"
#include "llmc/train/run_log.h"
#include "llmc/train/schedule.h"
#include "llmc/train/update_guard.h"

namespace llmc {
namespace {

TEST(Schedule, FourKinds) {
    using Kind = Schedule::Kind;
    const auto rate = [](Kind kind, int64_t step) { return Schedule{kind, 2, 0.1F, 20, 100}.rate(step); };
    for (const Kind kind : {Kind::Cosine, Kind::Linear, Kind::Constant, Kind::WarmupStableDecay}) {
        EXPECT_FLOAT_EQ(rate(kind, 0), 0.1F);
        EXPECT_FLOAT_EQ(rate(kind, 19), 2);
        EXPECT_FLOAT_EQ(rate(kind, 20), 2);
    }
    EXPECT_FLOAT_EQ(rate(Kind::Constant, 99), 2);
    EXPECT_FLOAT_EQ(rate(Kind::Cosine, 40), 0.2F + 0.9F * (1 + sqrtf(0.5F)));
    EXPECT_FLOAT_EQ(rate(Kind::Linear, 40), 1.55F);
    EXPECT_FLOAT_EQ(rate(Kind::WarmupStableDecay, 79), 2);
    EXPECT_FLOAT_EQ(rate(Kind::WarmupStableDecay, 85), 1.1F);
}

TEST(UpdateGuard, SkipsOutliersOnceItsWindowIsFull) {
    GuardHistory history;
    UpdateGuard guard(5, 5, history);
    const auto would_judge = [&](float loss, float norm) {
        GuardHistory copy = history;
        return UpdateGuard(5, 5, copy).judge(loss, norm);
    };
    for (int i = 0; i < 128; i++) {
        const Verdict verdict = guard.judge(3, 1);
        ASSERT_TRUE(verdict.apply() && std::isnan(verdict.loss_z));
    }
    EXPECT_EQ(guard.judge(3, 1).loss_z, 0);
    EXPECT_EQ(would_judge(4, 9).reason_to_skip, "loss z-score of 11.269428");
    EXPECT_EQ(would_judge(3, 9).reason_to_skip, "grad z-score of 11.269428");
    EXPECT_TRUE(would_judge(2, 0).apply());

    // A NaN is skipped, and leaves the detectors working.
    EXPECT_EQ(guard.judge(NAN, 1).reason_to_skip, "non-finite loss");
    EXPECT_FALSE(guard.healthy());
    EXPECT_EQ(guard.judge(4, 1).reason_to_skip, "loss z-score of 11.269428");
    EXPECT_TRUE(guard.healthy());
}

TEST(Sampler, CoinsAreLlmcs) {
    Coins coins(1337);
    for (const float expected : {0.23031723F, 0.19051826F, 0.31086516F}) EXPECT_FLOAT_EQ(coins.next(), expected);
}

TEST(Sampler, DrawsRightAtAnyOffsetOfTheLogits) {
    for (const float offset : {0.F, 200.F, -200.F}) {
        const std::vector<float> logits{offset, offset + logf(2), offset - 400, offset, offset - 400};
        EXPECT_EQ(draw_token(logits, 0), 0);
        EXPECT_EQ(draw_token(logits, 0.24F), 0);
        EXPECT_EQ(draw_token(logits, 0.26F), 1);
        EXPECT_EQ(draw_token(logits, 0.74F), 1);
        EXPECT_EQ(draw_token(logits, 1 - 0x1p-24F), 3);
    }
    EXPECT_LT(draw_token({NAN, INFINITY, 0}, 0.5F), 3);
}

TEST(Sampler, TemperatureTopKAndTopP) {
    const std::vector<float> logits{logf(0.1F), logf(0.4F), logf(0.2F), logf(0.3F)};
    const auto shares = [&](const SamplingRule& rule) {
        std::vector<int> counts(4);
        for (int i = 0; i < 630; i++) counts[draw_token(logits, (float(i) + 0.5F) / 630, rule)]++;
        return counts;
    };
    using Counts = std::vector<int>;
    EXPECT_EQ(shares({}), (Counts{63, 252, 126, 189}));
    EXPECT_EQ(shares({0.5F}), (Counts{21, 336, 84, 189}));
    for (const SamplingRule& greedy : {SamplingRule{0}, {1e-30F}, {1, 1}, {1, 0, 0}})
        EXPECT_EQ(shares(greedy), (Counts{0, 630, 0, 0}));
    EXPECT_EQ(shares({1, 3}), (Counts{0, 280, 140, 210}));
    EXPECT_EQ(shares({1, 99, 0.6}), (Counts{0, 360, 0, 270}));
    EXPECT_EQ(shares({1, 3, 0.75}), (Counts{0, 360, 0, 270}));
}

TEST(Sampler, RefillsTheCacheFromHalfAWindow) {
    std::vector<std::pair<size_t, int64_t>> calls;
    Sampler sampler(
        [&](const std::vector<int32_t>& tokens, int64_t past) {
            calls.emplace_back(tokens.size(), past);
            return std::vector<float>{0};
        },
        {0, 0, 0}, 4, {}, 1);
    for (int i = 0; i < 4; i++) sampler.next();
    EXPECT_EQ(calls, (decltype(calls){{3, 0}, {1, 3}, {2, 0}, {1, 2}}));
}

TEST(Sampler, PrintsWholeCharactersAndNoControlCodes) {
    PrintableText text;
    EXPECT_EQ(text.add("a\xe2"), "a");
    EXPECT_EQ(text.add("\x82"), "");
    EXPECT_EQ(text.add("\xac\n"), "\xe2\x82\xac\n");
    EXPECT_EQ(text.add("\x1b[2J\r\xc2\x9b%s"), "[2J%s");
    EXPECT_EQ(text.add("\xe2x\xff"), "\xef\xbf\xbdx\xef\xbf\xbd");
}

TEST(Mfu, KnowsCardsByTheirNames) {
    const auto teraflops = [](const char* name) { return peak_flops(name, DType::BF16).value_or(0) / 1e12; };
    EXPECT_DOUBLE_EQ(teraflops("NVIDIA H200"), 988.8);
    EXPECT_DOUBLE_EQ(teraflops("NVIDIA H100 PCIe"), 756);
    EXPECT_DOUBLE_EQ(teraflops("NVIDIA A100-SXM4-80GB"), 312);
    EXPECT_DOUBLE_EQ(teraflops("NVIDIA L40S"), 362);
    EXPECT_DOUBLE_EQ(teraflops("NVIDIA RTX A6000"), 154.8);
    EXPECT_EQ(teraflops("NVIDIA RTX A4000"), 0);
    EXPECT_EQ(teraflops("NVIDIA GeForce RTX 4090 Laptop GPU"), 0);
    EXPECT_EQ(peak_flops("NVIDIA A100 80GB PCIe", DType::FP32), 156e12);
}

TEST(Retention, KeepsRecentAndMilestoneSteps) {
    using Steps = std::vector<int64_t>;
    EXPECT_EQ((Retention{10, 0, 0}.expired({10, 20, 30})), Steps{});
    EXPECT_EQ((Retention{10, 2, 20}.expired({10, 20, 30, 40, 50})), (Steps{30, 10}));
    EXPECT_EQ((Retention{10, 1, 0}.expired({10, 13, 20, 25})), (Steps{13, 10}));
    EXPECT_EQ((Retention{0, 2, 0}.expired({3, 7, 11})), Steps{3});
}

TEST(Retention, CountsWhatTheDiskMustHold) {
    EXPECT_EQ((Retention{0, 0, 0}.most_at_once(0, 100)), 1);
    EXPECT_EQ((Retention{10, 0, 0}.most_at_once(0, 100)), 10);
    EXPECT_EQ((Retention{10, 3, 0}.most_at_once(0, 100)), 4);
    EXPECT_EQ((Retention{10, 3, 40}.most_at_once(0, 100)), 6);
}

TEST(RunFolder, KnowsOnlyItsOwnNames) {
    EXPECT_EQ(step_in_name("model_00000012.bin"), 12);
    EXPECT_EQ(step_in_name("state_123456789_00007.bin.partial"), 123456789);
    for (const char* name : {"model_12.bin", "model_00000012.bin.backup", "DONE_", "DONE_-0000001", "main.log"}) {
        EXPECT_EQ(step_in_name(name), std::nullopt) << name;
    }
}

TEST(RunLog, IsCutBackToTheCheckpoint) {
    const std::string start = "s:0 tel:5\ns:0 trl:5\n", log = start + "s:1 tel:4\ns:1 eval:0.2\ns:1 trl:4\ns:2 t";
    EXPECT_EQ(log_up_to(log, 1, false), start);
    EXPECT_EQ(log_up_to(log, 1, true), start + "s:1 tel:4\ns:1 eval:0.2\n");
    EXPECT_EQ(log_up_to(log, 2, true) + "s:2 t", log);
    EXPECT_EQ(log_up_to("a note\ns:0 trl:5\ns:1 trl:9\ns:2 trl:9\ns:1 trl:4\n", 3, true),
              "a note\ns:0 trl:5\ns:1 trl:4\n");
}

}  // namespace
}  // namespace llmc
