from .datasets import Dataset as Dataset
from .datasets import load_dataset as load_dataset
from .dimension import LocalDimension as LocalDimension
from .dimension import local_dimension as local_dimension
from .features import extract_features as extract_features
from .inverses import fit_inverse as fit_inverse
from .io import read_table as read_table
from .maps import DecisionMap as DecisionMap
from .maps import Quality as Quality
from .maps import decision_map as decision_map
from .maps import shared_legend as shared_legend
from .models import fit_classifier as fit_classifier
from .projections import Projection as Projection
from .projections import Projector as Projector
from .projections import fit_projection as fit_projection
from .storage import load_result as load_result
from .storage import save_result as save_result
from .tgt import Explanation as Explanation
from .tgt import Published as Published
from .tgt import TranslationProblem as TranslationProblem
from .tgt import explain_groups as explain_groups
from .tgt import find_groups as find_groups
from .tgt import score_translations as score_translations
from .tgt import solve_translations as solve_translations
from .validation import InputError as InputError

__version__: str
