// The output layer, logits = x weight^T, and the loss.
//
// The logits of a whole micro-batch would take 6 GiB at d12, so they are made and used a chunk of rows at a time. With
// a loss mask, only the rows that have a target are made at all.
#pragma once
#include "llmc/model/pass.h"

namespace llmc {

class Head {
public:
    // `weight` has a row for each token of the padded vocabulary. It may be the embedding's.
    Head(Pass& pass, Activation x, Parameter weight);

    // -log of the probability that the model gives each target, and 0 where the batch has none.
    std::vector<float> losses();

    // Adds the losses to the pass's total, and `scale` times their gradient to the weight's. Returns that of x.
    // If the batch has pairs, the losses are theirs, as llmc/model/dpo.h defines them.
    Gradient backward(float scale);

    // Computes the logits after each sequence's last token.
    void predict();

    // The size of a chunk, for a batch of N tokens.
    static std::array<int64_t, 2> logits_shape(const ModelShape& shape, int64_t N);

private:
    struct Rows;

    Tape& tape_;
    Value& x_;
    Parameter weight_;
};

}  // namespace llmc
