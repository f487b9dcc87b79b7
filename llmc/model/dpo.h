// Direct preference optimisation (Rafailov et al., 2023). An answer's reward is how much likelier it has become:
//
//   reward = beta (log p(answer) - log p_reference(answer))
//   margin = the chosen answer's reward - the rejected one's
//   loss   = -log sigmoid(margin)
//
// log p(answer) is minus the sum of its tokens' cross-entropies. So the loss's gradient is that of the cross-entropy,
// times beta sigmoid(-margin) on the chosen tokens, and times minus that on the rejected ones.
#pragma once
#include <algorithm>
#include <cmath>

#include "llmc/data/pairs.h"

namespace llmc {

// Sums over pairs, or their means.
struct Preferences {
    double chosen_reward = 0, rejected_reward = 0;
    double accuracy = 0;  // a pair counts if its margin is above 0

    double margin() const { return chosen_reward - rejected_reward; }
    void add(const Preferences& other, double weight = 1) {
        chosen_reward += weight * other.chosen_reward;
        rejected_reward += weight * other.rejected_reward;
        accuracy += weight * other.accuracy;
    }
};

struct PairLoss {
    // `losses` is the cross-entropy at each of the batch's inputs.
    PairLoss(const Pair& pair, const std::vector<float>& losses, double beta) {
        const LogProbabilities policy = pair.log_probabilities(losses);
        preferences.chosen_reward = beta * (double(policy.chosen) - pair.reference.chosen);
        preferences.rejected_reward = beta * (double(policy.rejected) - pair.reference.rejected);
        const double margin = preferences.margin();
        preferences.accuracy = double(margin > 0);
        loss = std::max(-margin, 0.0) + std::log1p(std::exp(-std::abs(margin)));  // this form cannot overflow
        weight = beta / (1 + std::exp(margin));
    }

    Preferences preferences;
    double loss;
    double weight;  // of the chosen tokens' cross-entropy in the gradient
};

}  // namespace llmc
