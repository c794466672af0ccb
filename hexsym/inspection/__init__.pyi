from .anomaly_map import Flaw as Flaw
from .camera_faults import CameraFault as CameraFault
from .estimators import AnomalyDetector as AnomalyDetector
from .evaluation import InspectionEvaluation as InspectionEvaluation
from .evaluation import evaluate_inspection as evaluate_inspection
from .inference import Inspection as Inspection
from .inference import inspect as inspect
from .operating_points import OperatingPoint as OperatingPoint
