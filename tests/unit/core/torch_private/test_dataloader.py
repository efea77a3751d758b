from torch.utils.data import DataLoader, RandomSampler

from paceline._internal.core.torch_private.dataloader import forget_iteration, given_num_samples


def test_the_attributes_of_an_iteration_exist():
    loader = DataLoader(range(3))
    before = dict(vars(loader))
    forget_iteration(loader)
    assert vars(loader) == before


def test_a_samplers_argument_is_told_from_its_default():
    assert [given_num_samples(RandomSampler(range(3), num_samples=each)) for each in (None, 3)] == [None, 3]
