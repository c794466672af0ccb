from .errors import BadFileError as BadFileError
from .errors import BadInputError as BadInputError
from .errors import DamagedError as DamagedError
from .errors import HexsymError as HexsymError
from .errors import OverBudgetError as OverBudgetError
from .job import Job as Job
from .outputs import overwriting as overwriting
