"""Routing (iDPA's Eq. 5), the task loop, and a small model that really learns and really keeps."""

import pytest
import torch
import torch.nn.functional as F
from by_hand import (
    SIDE,
    D,
    close,
    identical,
    learned,
    set_up,
    shaken,
    small_classifier,
    snapshot,
    two_tasks,
)
from toy_tasks import Learner, toy_task

import continual
import metrics
import options
import trunk as trunk_module
from continual import Pool, answer, examine, k_means, learn
from data import InputError, View, training_views
from methods import IDPA, ToRe
from support.backbones.cache import Trunk
from support.run import scoring, store

both_papers = pytest.mark.parametrize(
    "method_class, kind", [(IDPA, "detection"), (ToRe, "classification")]
)


def outputs(answers):
    """Every number in these answers, as one tensor."""
    parts = [part for each in answers for part in each.prediction[1:4] if part is not None]
    return torch.cat([part.flatten().float() for part in parts])


def pool_with_keys(queries, keys, directions=0):
    method, _ = set_up(Pool, "detection")
    for own in queries:
        method.grow(two_tasks("detection")[0])
        method.keys[-1].fit(own, keys, directions)
    return method


@pytest.mark.equation
def test_eq05_an_image_goes_to_the_task_with_the_nearest_key():
    method = pool_with_keys(F.normalize(torch.randn(3, 20, D), dim=-1), keys=4)
    queries = F.normalize(torch.randn(30, D), dim=-1)
    for query, route in zip(queries, method.route(queries)):
        cosines = [
            (F.cosine_similarity(query, key, dim=0), task)
            for task, keys in enumerate(method.keys)
            for key in keys.vectors
        ]
        assert route == max(cosines)[1]


@pytest.mark.equation
def test_eq05_a_single_key_is_the_direction_of_the_tasks_mean():
    queries = F.normalize(torch.randn(20, D), dim=-1)
    close(pool_with_keys([queries], keys=1).keys[0].vectors[0], F.normalize(queries.sum(0), dim=0))


@pytest.mark.equation
def test_eq05_with_every_direction_forgiven_it_is_a_mahalanobis_distance():
    own, queries = F.normalize(torch.randn(2, 50, D) * torch.rand(D) + 1, dim=-1)
    method = pool_with_keys([own], keys=3, directions=D)
    covariance = own.T.cov()
    metric = (torch.eye(D) + covariance / (0.003 * covariance.trace())).inverse()
    for query, similarity in zip(queries, method.similarity(queries)[:, 0]):
        distance = min((query - key) @ metric @ (query - key) for key in method.keys[0].vectors)
        close(similarity, 1 - distance / 2)


@pytest.mark.equation
def test_eq05_a_difference_along_a_tasks_own_variety_is_forgiven():
    """Task 0 varies along y. The query lies far out on y, yet nearer to task 1's key."""
    varied = F.normalize(torch.tensor([[1, -0.3, 0], [1, 0.3, 0]]), dim=-1)
    other, query = F.normalize(torch.tensor([[[1, 0.5, 0.3]], [[1, 0.5, 0]]]), dim=-1)
    routes = [pool_with_keys([varied, other], 1, directions).route(query) for directions in (0, 1)]
    assert routes == [1, 0]


@pytest.mark.equation
def test_eq05_the_query_is_the_mean_normalised_patch_of_a_frozen_layer():
    model, images = shaken(small_classifier()), torch.randint(256, (1, 3, SIDE, SIDE))
    features, query = model.trunk(images)
    patches = model.vit.blocks[2](features)[0, 1:]  # three quarters of the way up
    total = sum((patch - patch.mean()) / patch.std(correction=0) for patch in patches)
    close(query[0], total / total.norm())


@pytest.mark.equation
def test_fap_cap_and_ffp_follow_the_papers_definitions():
    N = 5
    AP = [(100 * torch.rand(i + 1)).tolist() for i in range(N)]
    means = [sum(row) / len(row) for row in AP]
    lost = sum(AP[i][i] - AP[N - 1][i] for i in range(N - 1))
    assert metrics.final_average(AP) == pytest.approx(means[-1])
    assert metrics.cumulative_average(AP) == pytest.approx(sum(means) / N)
    assert metrics.final_forgetting(AP) == pytest.approx(lost / (N - 1))


def test_k_means_finds_separate_clusters_and_copes_with_too_few_points():
    clusters = 10 * torch.eye(3)[:, None] + torch.randn(3, 8, 3)
    centres = k_means(clusters.flatten(0, 1), 3)
    close(centres[centres.argmax(1).argsort()], clusters.mean(1))
    assert k_means(torch.ones(2, 3), 5).tolist() == [[1, 1, 1]]


def test_a_small_detector_learns_two_tasks_in_turn_and_keeps_the_first():
    torch.manual_seed(1)  # a backbone that does not find the squares by luck
    method, trunk = set_up(IDPA, "detection", epochs=20)
    untrained, backbone = Pool(method.model, method.options), snapshot(method.model)
    rows = []
    for i, task in enumerate(two_tasks("detection")):
        learn(untrained, task, trunk)
        learn(method, task, trunk)
        rows.append(examine(method, range(i + 1), Trunk(method.model), {}))
    for i, task in enumerate(method.tasks):
        assert scoring.score(task, list(answer(untrained, task.test, trunk)))["AP50"] < 40
        assert scoring.score(task, rows[-1][i])["AP50"] > 90
        assert {each.task for each in rows[-1][i]} == {i}
    assert torch.equal(outputs(rows[-1][0]), outputs(rows[0][0]))
    assert identical(snapshot(method.model), backbone)


def test_a_small_classifier_learns_two_domains_in_turn():
    method, trunk = learned(ToRe, "classification")
    for i, found in examine(method, [0, 1], trunk, {}).items():
        assert scoring.score(method.tasks[i], found)["ACC"] == 100
        assert {each.task for each in found} == {i}


@both_papers
def test_the_first_task_is_bit_identical_after_the_last_and_reloaded(method_class, kind, tmp_path):
    (method, trunk), (first, second) = set_up(method_class, kind), two_tasks(kind)
    learn(method, first, trunk)
    before = outputs(answer(method, first.test, trunk))
    learn(method, second, trunk)
    record = {"backbone": "", "tasks": [store.describe(task) for task in method.tasks]}
    store.save_pool(tmp_path, method, record)
    reloaded = method_class(method.model, method.options)
    store.load_pool(tmp_path, reloaded, record)
    assert torch.equal(outputs(answer(reloaded, first.test, Trunk(method.model))), before)


@both_papers
def test_the_seed_fixes_what_is_learned(method_class, kind):
    def expert(seed, before=0):
        torch.manual_seed(0)
        method, trunk = set_up(method_class, kind, seed=seed)
        torch.manual_seed(before)  # whatever ran before
        learn(method, two_tasks(kind)[0], trunk)
        return snapshot(method.experts)

    first = expert(0)
    assert identical(expert(0, before=1), first) and not identical(expert(1), first)


@both_papers
def test_each_image_of_a_mixed_batch_is_routed_and_scored_on_its_own(method_class, kind):
    method, trunk = learned(method_class, kind)
    samples = [task.test[i] for i in range(3) for task in method.tasks]
    alone, batched = list(answer(method, samples, trunk)), Trunk(method.model)
    batched.batch_size = 6
    together = list(answer(method, samples, batched))
    assert [each.task for each in together] == [0, 1] * 3
    close(outputs(together), outputs(alone), atol=1e-4)


def test_a_memo_spares_known_answers_but_not_those_of_another_route():
    (method, trunk), memo = learned(IDPA, "detection"), {}
    samples = method.tasks[0].test[:1]
    first, again, forced = (next(answer(method, samples, trunk, s, memo)) for s in (None, None, 1))
    assert again.prediction is first.prediction
    assert (forced.task, forced.prediction.names) == (1, method.tasks[1].names)


@pytest.mark.parametrize("vocabulary, names", [("routed", ["red"]), ("seen", ["red", "blue"])])
def test_the_vocabulary_is_the_tasks_own_or_every_name_once(vocabulary, names):
    method, _ = set_up(Pool, "detection", vocabulary=vocabulary)
    for task in two_tasks("detection") * 2:
        method.grow(task)
    assert method.names(0) == names


def test_features_are_the_same_from_memory_and_from_disk():
    model, views = small_classifier(), [View(s, SIDE) for s in two_tasks("detection")[0].train]
    fresh = Trunk(model)(views)
    for trunk in (Trunk(model), Trunk(model, megabytes=0)):
        trunk(views)
        trunk.model = small_classifier()  # computing again would give other features
        cached = trunk(views[::-1])
        assert torch.equal(cached.features.flip(0), fresh.features)
        assert torch.equal(cached.query.flip(0), fresh.query)


def test_training_that_diverges_is_an_error():
    with pytest.raises(InputError, match="night: training diverged"):
        learned(IDPA, "detection", lr=1e30)


def test_a_task_of_one_view_still_finds_a_similar_image_familiar():
    method = pool_with_keys([F.normalize(torch.randn(1, D), dim=-1)], keys=4)
    assert method.is_familiar(0.98) and not method.is_familiar(0.8)


def test_the_lessons_own_defaults_and_trunk_suffice():
    tasks = [toy_task("detection", number) for number in range(2)]
    model = Learner("idpa").model
    method = IDPA(model, options.Options(size=64, epochs=0.25))
    rows = list(continual.learn_in_turn(method, tasks, trunk_module.Trunk(model)))
    assert [list(row.scores) for row in rows] == [[0], [0, 1]] and len(rows[0].losses) == 3


@pytest.mark.parametrize("name", ["idpa", "diki", "sequential"])
def test_each_row_equals_asking_every_image_afresh(name):
    """The last task trains on the first one's test images, so its keys win them."""
    learner = Learner(name)
    method, trunk, tasks = learner.method, learner.trunk, learner.stream
    tasks[2].train = tasks[0].test[:1]
    for row in continual.learn_in_turn(method, tasks, trunk):
        for i, task in enumerate(method.tasks):
            fresh = list(continual.answer(method, task.test, trunk))
            assert [a.task for a in row.answers[i]] == [a.task for a in fresh]
            assert row.scores[i] == metrics.score(task, fresh)
    assert row.answers[0][0].task == 2


def test_an_old_image_meets_only_the_new_keys():
    learner, compared = Learner("idpa"), []
    rows = continual.learn_in_turn(learner.method, learner.stream, learner.trunk)
    next(rows), next(rows)
    learner.method.keys[0].register_forward_hook(lambda _, x, out: compared.append(len(out)))
    next(rows)
    assert sum(compared) <= 3 * len(learner.stream[2].test)  # none of the four old images


def test_a_task_that_forbids_mirroring_has_no_mirrored_view():
    task, settings = toy_task("detection", 0), options.Options()
    assert any(view.flip for view in training_views(task, settings))
    task.mirror = False
    assert not any(view.flip for view in training_views(task, settings))
