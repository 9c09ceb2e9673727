from methods import IDPA


class IDPAPlus(IDPA):
    pass
