"""The cross-domain paper's experiment: recall against the share of common users that training may link."""

from itertools import combinations

import numpy as np

from warmstart.offline.data.dataset import Dataset
from warmstart.offline.data.events import Ratings, build_histories
from warmstart.offline.data.interactions import get_domains, get_positive_mask, select_rows
from warmstart.offline.evaluation import metrics
from warmstart.offline.evaluation.event_splits import MAX_QUERIES, sample_sorted
from warmstart.offline.evaluation.results import TransferResult
from warmstart.offline.evaluation.tasks import Task, build_user_tasks, get_domain_indices
from warmstart.offline.training.collaborative.embeddings import fit_maps, train_embeddings
from warmstart.offline.training.progress import AdvanceCallback, Progress
from warmstart.ranking.model.model import Description
from warmstart.ranking.model.parts import Embeddings
from warmstart.ranking.users.transfer import CrossDomainTransfer

COMMON_USER_SHARES = [n / 10 for n in range(1, 11)]
_TEST_SHARE = 0.2
_MIN_COMMON_USERS = 20
_MAX_DOMAIN_PAIRS = 3  # each pair costs eleven word2vec trainings


def run_transfer_experiment(
    dataset: Dataset, description: Description, notes: list[str], progress: Progress
) -> list[TransferResult]:
    """Return results in both directions for the domain pairs with the most common users. May append to `notes`."""
    likes = select_rows(dataset.ratings, get_positive_mask(dataset))
    domain = get_domain_indices(dataset)
    users = [
        np.unique(likes.users[domain[likes.items] == domain_index]) for domain_index in range(len(get_domains(dataset)))
    ]
    common_users = {pair: np.intersect1d(users[pair[0]], users[pair[1]]) for pair in combinations(range(len(users)), 2)}
    pairs = sorted(
        (pair for pair in common_users if len(common_users[pair]) >= _MIN_COMMON_USERS),
        key=lambda domain_pair: -len(common_users[domain_pair]),
    )
    if not pairs:
        notes.append(f"No cross-domain experiment: no two domains have {_MIN_COMMON_USERS} users in common.")
    elif len(pairs) > _MAX_DOMAIN_PAIRS:
        notes.append(
            f"The cross-domain experiment covers the {_MAX_DOMAIN_PAIRS} pairs of domains that share most users."
        )
    directions = []
    with progress.track_step("transferring", len(pairs[:_MAX_DOMAIN_PAIRS]) * len(COMMON_USER_SHARES)) as advance:
        for pair in pairs[:_MAX_DOMAIN_PAIRS]:
            pair_likes = select_rows(likes, np.isin(domain[likes.items], pair))
            directions += _DomainPairExperiment(pair_likes, domain, description, common_users[pair]).measure_directions(
                *pair, advance
            )
    return directions


class _DomainPairExperiment:
    """The experiment on two domains. Test users are excluded from training, so both directions share each model."""

    def __init__(self, likes: Ratings, domain: np.ndarray, description: Description, common_users: np.ndarray) -> None:
        self._likes = likes
        self._domain = domain
        self._description = description
        self._seed = description.training.seed
        self._rng = np.random.default_rng(self._seed)
        test_users = sample_sorted(common_users, _TEST_SHARE, MAX_QUERIES, self._rng)
        self._common_user_count = len(common_users)
        self._linkable_users = self._rng.permutation(np.setdiff1d(common_users, test_users))
        is_tested = np.isin(likes.users, test_users)
        self._training = select_rows(likes, ~is_tested)
        self._test = select_rows(likes, is_tested)

    def measure_directions(
        self, first_domain: int, second_domain: int, advance: AdvanceCallback
    ) -> list[TransferResult]:
        """Measure recall in both directions at each of COMMON_USER_SHARES."""
        domain_names = self._description.domains
        domain = self._domain
        tasks = {
            domain_names.index(task.domain): task
            for task in build_user_tasks("", self._test, domain, domain_names, self._rng)
        }
        order = np.argsort(-np.bincount(self._training.items, minlength=len(domain)), kind="stable")
        directions = {}
        for source, target in ((first_domain, second_domain), (second_domain, first_domain)):
            popular_items = np.append(order[domain[order] == target], [-1] * metrics.LIST_LENGTH)[: metrics.LIST_LENGTH]
            query_count = len(tasks[target].queries)
            user_counts = (
                len(np.unique(self._select_domain(self._likes, domain_index).users))
                for domain_index in (source, target)
            )
            popularity_recall = _estimate_recall(np.tile(popular_items, (query_count, 1)), tasks[target])
            directions[source, target] = TransferResult(
                domain_names[source],
                domain_names[target],
                next(user_counts),
                next(user_counts),
                self._common_user_count,
                query_count,
                COMMON_USER_SHARES,
                [],
                [],
                popularity_recall,
            )

        separate_embeddings = train_embeddings(self._training, domain, self._seed, Progress())
        identity_maps = np.tile(
            np.eye(separate_embeddings.vectors.shape[1], dtype=np.float32), (len(domain_names), len(domain_names), 1, 1)
        )
        for share in COMMON_USER_SHARES:
            likes = self._unlink_users(self._linkable_users[round(share * len(self._linkable_users)) :], second_domain)
            maps, _ = fit_maps(
                [self._select_domain(likes, domain_index) for domain_index in range(len(domain_names))],
                separate_embeddings.vectors,
            )
            joint_embeddings = train_embeddings(likes, np.zeros_like(domain), self._seed, Progress())
            for (source, target), direction in directions.items():
                direction.transfer.append(
                    self._measure_recall(separate_embeddings._replace(maps=maps), source, target, tasks[target])
                )
                direction.joint.append(
                    self._measure_recall(joint_embeddings._replace(maps=identity_maps), source, target, tasks[target])
                )
            advance(1)
        return list(directions.values())

    def _select_domain(self, likes: Ratings, domain: int) -> Ratings:
        return select_rows(likes, self._domain[likes.items] == domain)

    def _unlink_users(self, users: np.ndarray, domain: int) -> Ratings:
        """Return the training likes, with each of `users` given a different user id in `domain`."""
        likes = self._training
        is_reassigned = np.isin(likes.users, users) & (self._domain[likes.items] == domain)
        likes = likes._replace(users=likes.users + is_reassigned * (likes.users.max() + 1))
        return select_rows(likes, np.argsort(likes.users, kind="stable"))

    def _measure_recall(self, embeddings: Embeddings, source: int, target: int, task: Task) -> metrics.Estimate:
        domain = self._domain
        rows = np.arange(len(self._domain), dtype=np.int32)
        transfer = CrossDomainTransfer(embeddings, domain)
        histories = build_histories(self._select_domain(self._test, source), task.queries, rows, rows, len(rows))
        shape = (len(task.queries), len(self._description.domains), metrics.LIST_LENGTH)
        lists = np.full(shape, -1, np.int32)
        scores = np.zeros(shape, np.float32)
        eligible = np.where(domain == target, domain, np.int16(-1))
        transfer.rank(transfer.build_queries(histories.indptr, histories.rows), histories, eligible, lists, scores)
        return _estimate_recall(lists[:, target], task)


def _estimate_recall(lists: np.ndarray, task: Task) -> metrics.Estimate:
    return metrics.estimate_mean(metrics.compute_query_metrics(lists, task.truth)["recall@100"])
